"""Runs a step eagerly, or captures it as a CUDA graph and replays it.

A step is a function that reads a tree of device tensors (see `gfsl.packing.tensor_tree`) and writes
its results into some of them. A capture freezes their addresses and every Python value. So packs
share a capture by copying their tensors into the same persistent buffers.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor

from gfsl.errors import CaptureError
from gfsl.packing import operators
from gfsl.packing.optimizer import PackedAdam
from gfsl.packing.sparse import SparseMatrix
from gfsl.packing.tensor_tree import TreeT, compute_signature, list_tensors, map_tensors

Step = Callable[..., None]
Replay = Callable[[], None]

_CHECKED_STEP_COUNT = 2  # The second step's output depends on the first step's update.
_CHECK_TOLERANCE = 2e-3  # On the mean relative difference. Atomic sums are not deterministic.
_MAX_CAPTURE_COUNT = 256
# Captures are dropped above these shares of the process's GPU memory: before a pack of a new shape
# or size, and before any pack, since other capacities and smaller packs add buffers too.
_MAX_SHARE_BEFORE_NEW_PACK, _MAX_SHARE = 0.3, 0.75


class StepRunner:
    """Runs steps eagerly."""

    mode = "eager"
    has_static_shapes = False  # Whether a new shape has a cost.

    @contextmanager
    def use_for_pack(self, shape: Hashable, run_count: int) -> Iterator[None]:
        """Enclose the training of one pack."""
        yield

    def pin(self, name: str, tree: TreeT) -> TreeT:
        """Return `tree` in buffers that later packs reuse.

        The result is valid until a tree of the same shapes is pinned under the same `name`.
        """
        return tree

    def run(
        self, name: str, step: Step, inputs: tuple[Any, ...], output: Tensor, count: int = 1
    ) -> None:
        """Call `step(*inputs)` `count` times.

        `step` must depend on nothing but `name`, `inputs` and the per-pack parameters of the pack
        among them. `output` is the tensor of `inputs` by which a replay is checked.
        """
        for _ in range(count):
            step(*inputs)


class CaptureBackend(Protocol):
    def warm_up(self, function: Callable[[], None]) -> None:
        """Call `function`, so that all that it initializes lazily exists before a capture."""

    def capture(self, function: Callable[[], None]) -> Replay:
        """Record the device work of `function` without changing any tensor."""

    def get_memory_share(self) -> float:
        """Return the share of the process's device memory that is reserved."""

    def release(self) -> None:
        """Return the memory of the captures, all of which have been deleted."""


class CapturingRunner(StepRunner):
    """Runs a step eagerly the first time, and captures it the second time."""

    mode = "cuda_graph"
    has_static_shapes = True

    def __init__(self, backend: CaptureBackend) -> None:
        self._backend = backend
        self._buffers: dict[Hashable, list[Tensor]] = {}
        # With each replay, all that it refers to by address.
        self._replays: dict[Hashable, tuple[Replay, object]] = {}
        self._warm_keys: set[Hashable] = set()
        self._pack_keys: set[Hashable] = set()
        self._checked_keys: set[Hashable] = set()
        self._pack_shape: Hashable = None

    @contextmanager
    def use_for_pack(self, shape: Hashable, run_count: int) -> Iterator[None]:
        is_new = (shape, run_count) not in self._pack_keys
        max_share = _MAX_SHARE_BEFORE_NEW_PACK if is_new else _MAX_SHARE
        is_full = self._backend.get_memory_share() > max_share
        if is_full or max(len(self._replays), len(self._buffers)) > _MAX_CAPTURE_COUNT:
            self._release()
        self._pack_keys.add((shape, run_count))
        self._pack_shape = shape
        try:
            yield
        except torch.OutOfMemoryError:
            self._release()
            raise

    def _release(self) -> None:
        for collection in (self._buffers, self._replays, self._warm_keys, self._pack_keys):
            collection.clear()
        self._backend.release()

    def pin(self, name: str, tree: TreeT) -> TreeT:
        tensors = list_tensors(tree)
        key = name, tuple(map(_describe_type, tensors))
        if key not in self._buffers:
            self._buffers[key] = [tensor.new_empty(tensor.shape) for tensor in tensors]
        buffers = iter(self._buffers[key])
        return map_tensors(lambda tensor: next(buffers).copy_(tensor), tree)

    def run(
        self, name: str, step: Step, inputs: tuple[Any, ...], output: Tensor, count: int = 1
    ) -> None:
        def call_step() -> None:
            # Fresh containers, so that no cached property carries a value into a capture.
            step(*map_tensors(lambda tensor: tensor, inputs))

        key = name, compute_signature(inputs, _describe_location)
        if count and key not in self._warm_keys:
            # An error may be that of a Triton kernel. If not, it recurs without capture.
            with _convert_to_capture_error(f"warming up step '{name}' failed"):
                self._backend.warm_up(call_step)
            self._warm_keys.add(key)
            count -= 1
        if count and key not in self._replays:
            with _convert_to_capture_error(f"capturing step '{name}' failed"):
                replay = self._backend.capture(call_step)
                # `inputs` are valid for `count` steps only: a later step may need more capacity.
                checked_count = min(count, _CHECKED_STEP_COUNT)
                if (check_key := (name, self._pack_shape, checked_count)) not in self._checked_keys:
                    self._check_replay(replay, call_step, inputs, output, checked_count)
                    self._checked_keys.add(check_key)
            self._replays[key] = replay, (step, inputs)
        for _ in range(count):
            self._replays[key][0]()

    def _check_replay(
        self, replay: Replay, call_step: Replay, inputs: object, output: Tensor, count: int
    ) -> None:
        """Compare replays with eager steps from the same state, and restore that state."""
        tensors = list_tensors(inputs)
        saved_tensors, outputs = [tensor.clone() for tensor in tensors], []
        for function in (replay, lambda: self._backend.warm_up(call_step)):
            output.zero_()
            for _ in range(count):
                function()
            outputs.append(output.nan_to_num(-1, -1, -1))
            for tensor, saved_tensor in zip(tensors, saved_tensors, strict=True):
                tensor.copy_(saved_tensor)
        scales = outputs[0].abs() + outputs[1].abs()
        differences = ((outputs[0] - outputs[1]).abs() / (scales + 1e-3)).sum()
        difference = float(differences / (scales > 0).sum().clamp(min=1))
        if difference > _CHECK_TOLERANCE:
            raise CaptureError(f"a replay differs from the eager step by {difference:.1%}")


class CudaGraphBackend:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # Captures share one pool, which is safe because a step leaves no result in it.
        self._pool = torch.cuda.graph_pool_handle()
        with _convert_to_capture_error("checking the Triton kernels failed"):
            enable_triton_kernels(torch.device("cuda"))

    def warm_up(self, function: Callable[[], None]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, function: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            function()
        return graph.replay

    def get_memory_share(self) -> float:
        total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        max_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction()
        return float(torch.cuda.memory_reserved() / max_bytes)

    def release(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # A pool ends with its last graph.
        torch.cuda.empty_cache()


@cache
def get_cuda_graph_runner() -> CapturingRunner:
    """Return the process's one runner, whose memory limit covers the packs of all data sets."""
    return CapturingRunner(CudaGraphBackend())


def disable_cuda_graphs() -> None:
    """Drop the process's runner, whose captures end with its last user, and the Triton kernels."""
    get_cuda_graph_runner.cache_clear()
    operators.triton_kernels = None


def enable_triton_kernels(device: torch.device) -> None:
    """Use the Triton kernels in this process if they compile and agree with torch's operators."""
    operators.triton_kernels = None
    expected = _compute_kernel_samples(device)
    try:
        operators.triton_kernels = import_module("gfsl.packing.triton_kernels")
        torch.testing.assert_close(_compute_kernel_samples(device), expected, rtol=1e-4, atol=1e-4)
    except Exception:  # Triton is absent, lacks a C compiler, or does not support this GPU.
        operators.triton_kernels = None
    torch.cuda.synchronize()  # It raises if a kernel has left the context unusable.


def _compute_kernel_samples(device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    matrix, dense, weight, gradient = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((37, 37), (3, 37, 64), (3, 1600), (3, 1600))
    )
    csr = (matrix * (matrix > 0.5)).flatten().nonzero()[:, 0]
    offsets = torch.searchsorted(csr, torch.arange(38, device=device) * 37, out_int32=True)
    sparse = SparseMatrix(offsets, (csr % 37).int(), matrix.flatten()[csr], 37)
    per_run = sparse.with_values(dense.flatten(1)[:, : len(csr)].contiguous())
    rates, decays = (0.1, 0.2, 0.3), (0.0, 0.5, 0.5)
    optimizer = PackedAdam.from_weights({"weight": weight})
    optimizer.set_groups(rates, decays)
    settings = torch.tensor([rates, decays], device=device)
    for step in torch.arange(1, 3, device=device):
        optimizer.update({"weight": weight}, {"weight": gradient}, step, settings[0], settings[1])
    return [sparse @ dense, per_run @ dense, weight]


@contextmanager
def _convert_to_capture_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, CaptureError | torch.OutOfMemoryError):
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise CaptureError(f"{action}: {type(error).__name__}: {first_line}") from error


def _describe_type(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype


def _describe_location(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.stride(), _describe_type(tensor)
