"""CUDA graph capture for training steps.

A GAN step is several hundred small kernels, so eager execution on a GPU is bound by launch overhead.
"""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ehrsatz.training import distributed

type StepFunction = Callable[..., None]
type InputShapes = tuple[torch.Size, ...]

WARMUP_STEPS = 2  # eager calls per input shape, which allocate optimizer state and library workspaces


def supports_graphs(device: torch.device) -> bool:
    """Return whether steps on `device` are captured. A multi-process all-reduce goes through the host, and is not."""
    return device.type == "cuda" and distributed.get_world_size() == 1


def compile_step(step: StepFunction, device: torch.device) -> StepFunction:
    """Return a function that copies its tensor arguments to `device` and calls `step` with them.

    On CUDA, `step` is captured once per combination of input shapes and then replayed. It must therefore update all
    state in place, use `capturable` optimizers, and never synchronize with the host.
    """
    if supports_graphs(device):
        return _GraphedStep(step, device)
    return lambda *inputs: step(*(tensor.to(device) for tensor in inputs))


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable `gc`: destroying an earlier phase's `CUDAGraph` invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _GraphedStep:
    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # No tensor that a graph allocates outlives its replay, so all graphs can share one memory pool.
        self._pool = torch.cuda.graph_pool_handle()
        self._call_counts = Counter[InputShapes]()
        self._graphs: dict[InputShapes, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        self._call_counts[shapes] += 1
        with torch.cuda.device(self._device):
            if self._call_counts[shapes] <= WARMUP_STEPS:
                self._run_eagerly(inputs)
                return
            if shapes not in self._graphs:
                self._graphs[shapes] = self._capture_graph(inputs)
            graph, static_inputs = self._graphs[shapes]
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor, non_blocking=True)
            graph.replay()

    def _run_eagerly(self, inputs: tuple[Tensor, ...]) -> None:
        """Run a warm-up step, which must use the capture stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            # A capturable optimizer warns when it steps outside capture, which warm-up requires.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True", UserWarning)
            self._step(*(tensor.to(self._device) for tensor in inputs))
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.to(self._device) for tensor in inputs]
        with _disable_garbage_collection(), torch.cuda.graph(graph, self._pool, self._stream):
            self._step(*static_inputs)
        return graph, static_inputs
