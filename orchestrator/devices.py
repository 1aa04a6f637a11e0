"""Selects the device on which this machine trains."""

from collections.abc import Callable

from cluster.gpus import find_cuda_problem, has_unused_gpus
from gfsl.errors import InputError, create_unknown_name_error

DEVICE_NAMES = ("auto", "cpu", "cuda")


def validate_device(requested: str) -> str:
    if requested not in DEVICE_NAMES:
        raise create_unknown_name_error("device", requested, DEVICE_NAMES)
    return requested


def resolve_local_device(requested: str, on_note: Callable[[str], None] = lambda text: None) -> str:
    """Resolve `auto` to `cuda` if torch can run on this machine's GPUs, and otherwise to `cpu`.

    Args:
        requested: One of `DEVICE_NAMES`.
        on_note: Receives the reason if `auto` leaves a GPU unused.

    Raises:
        InputError: If `requested` is unknown, or is `cuda` and torch cannot use a GPU.
    """
    if validate_device(requested) == "cpu":
        return "cpu"
    if (problem := find_cuda_problem()) is None:
        return "cuda"
    if requested == "cuda":
        raise InputError(f"--device cuda needs a GPU that torch can use, but {problem}")
    if has_unused_gpus():
        on_note(f"using the CPU, because {problem}")
    return "cpu"
