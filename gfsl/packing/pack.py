"""Runs of one shape, with their per-run parameters and seeds as device tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from gfsl.packing.tensor_tree import TensorGroup

if TYPE_CHECKING:
    from torch import Tensor

    from gfsl.config import MethodConfig
    from gfsl.packing.device_graph import DeviceGraph
    from gfsl.run import RunConfig


@dataclass(eq=False)
class Pack(TensorGroup):
    """A step reads per-run values through `get_parameter` only, so packs can share a capture."""

    runs: Sequence[RunConfig] = field(compare=False)
    graph: DeviceGraph
    shape: Hashable
    parameter_names: tuple[str, ...]
    nonzero_parameters: frozenset[str]  # A step may skip work for a parameter that is not in it.
    parameters: Tensor  # [parameter_names, P]
    seeds: Tensor  # [P], int32

    @classmethod
    def from_runs(cls, runs: Sequence[RunConfig], graph: DeviceGraph) -> Self:
        names = tuple(runs[0].method.per_run_names)
        values = np.array([[run.method.values[name] for run in runs] for name in names])
        nonzero = frozenset(name for name, row in zip(names, values, strict=True) if row.any())
        parameters = graph.upload(values.astype(graph.host.features.dtype))
        seeds = graph.upload(np.array([run.seed for run in runs]).astype(np.int32))
        return cls(runs, graph, runs[0].shape, names, nonzero, parameters, seeds)

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def method(self) -> MethodConfig:
        """The first run's config. Only its per-pack parameters hold for all runs."""
        return self.runs[0].method

    def get_parameter(self, name: str, ndim: int = 1) -> Tensor:
        """Return a per-run parameter as [P, 1, ...] with `ndim` dimensions."""
        return self.parameters[self.parameter_names.index(name)].view(-1, *[1] * (ndim - 1))

    def select_runs(self, indices: Iterable[int]) -> Pack:
        return Pack.from_runs([self.runs[index] for index in indices], self.graph)

    def repeat_runs(self, count: int) -> Pack:
        """Return a pack with `count` consecutive copies of each run, without a host transfer."""
        return replace(
            self,
            runs=[run for run in self.runs for _ in range(count)],
            parameters=repeat_rows(self.parameters.T, count).T,
            seeds=repeat_rows(self.seeds, count),
        )


def repeat_rows(tensor: Tensor, count: int) -> Tensor:
    """Map [P, ...] to [P·count, ...], with consecutive copies."""
    return tensor[:, None].expand(-1, count, *tensor.shape[1:]).flatten(0, 1)
