"""`torch.distributed` wrappers for jobs that `torchrun` starts. With one process they are no-ops.

Every rank reads the same data and runs the same steps, so only seeds, elapsed time and gradients are synchronized.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ehrsatz.core.messages import InputError, Problem, log

if TYPE_CHECKING:
    from torch import Tensor

_is_initialized = False


def is_torchrun_job() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def get_world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if _is_initialized else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if _is_initialized else 0


def is_main_process() -> bool:
    """Return whether this is rank 0, the only process that logs and writes files."""
    return get_rank() == 0


@contextmanager
def init_process_group() -> Iterator[None]:
    """Initialize the process group for the duration of the block, if `torchrun` started this process."""
    global _is_initialized
    if not is_torchrun_job():
        yield
        return
    import torch
    from torch import distributed

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    distributed.init_process_group("gloo")
    _is_initialized = True
    log.setLevel(log.level if is_main_process() else logging.ERROR)
    try:
        yield
    finally:
        _is_initialized = False
        distributed.destroy_process_group()


def broadcast_object[Value](value: Value) -> Value:
    """Return rank 0's `value` on every rank. With one process, return `value` unchanged."""
    values = [value]
    _run_collective("broadcast_object_list", values)
    return values[0]


def all_gather_objects[Value](value: Value) -> list[Value]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    _run_collective("all_gather_object", values, value)
    return values


def all_reduce_gradients(parameters: Iterable[Tensor], scale: float = 1.0) -> None:
    """Replace each gradient with `scale` times its sum over all ranks."""
    if get_world_size() > 1:
        import torch

        parameter_list = list(parameters)
        flat_gradients = torch.cat(
            [(p.grad if p.grad is not None else torch.zeros_like(p)).flatten().cpu() for p in parameter_list]
        )
        _run_collective("all_reduce", flat_gradients)
        for parameter, gradient in zip(
            parameter_list, torch.split(flat_gradients * scale, [p.numel() for p in parameter_list]), strict=True
        ):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))


def _run_collective(operation: str, *arguments: Any) -> None:
    if get_world_size() > 1:
        from torch import distributed

        try:
            getattr(distributed, operation)(*arguments)
        except RuntimeError:
            cause = "another process of this job has stopped"
            raise InputError(Problem(cause, "See its error message. To continue a fit, pass --resume")) from None
