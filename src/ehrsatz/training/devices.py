"""Selection and validation of the PyTorch device."""

from ehrsatz.core.messages import Problem


def check_device(device: str) -> list[Problem]:
    if _is_device_available(device):
        return []
    return [Problem(f"the device {device!r} is not available", "Use cpu, or cuda on a machine with a GPU")]


def resolve_device(device: str, *, prefer_cuda: bool) -> str:
    """Resolve "auto" to "cuda" if `prefer_cuda` is set and a GPU is usable, and otherwise to "cpu"."""
    if device != "auto":
        return device
    if not prefer_cuda:
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() and _is_device_available("cuda") else "cpu"


def _is_device_available(device: str) -> bool:
    if device in ("cpu", "auto"):
        return True
    import torch

    try:
        torch.zeros(1, device=device)
    except RuntimeError, AssertionError, ImportError:
        return False
    return True
