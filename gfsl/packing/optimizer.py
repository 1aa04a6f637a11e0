"""Adam with a learning rate and a weight decay for each run.

This is the only module that uses a private function of torch. `torch.optim.Adam` cannot update
slices of a tensor with different rates, and `pyproject.toml` admits only tested releases.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Self

import torch
from torch import Tensor

from gfsl.packing import operators
from gfsl.packing.tensor_tree import TensorGroup, map_tensors
from gfsl.packing.weights import Weights, get_trainable

BETAS, EPSILON = (0.9, 0.999), 1e-8


@dataclass(eq=False)
class PackedAdam(TensorGroup):
    """Updates each run's weights in place, as the run's own `torch.optim.Adam` would."""

    first_moments: Weights
    second_moments: Weights
    # torch's fused kernel takes one rate per call, so consecutive runs with equal settings share a
    # call. Each group is (stop index, weight decay). The Triton kernel needs no groups.
    groups: tuple[tuple[int, float], ...] = ()

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        trainable = get_trainable(weights)
        return cls(
            map_tensors(torch.zeros_like, trainable), map_tensors(torch.zeros_like, trainable)
        )

    def set_groups(self, rate_keys: Sequence[Hashable], weight_decays: Sequence[float]) -> None:
        """Group the runs. Those with equal `rate_keys` must have equal rates in every step."""
        if operators.get_triton_kernels(next(iter(self.first_moments.values()))):
            return
        settings = groupby(zip(rate_keys, weight_decays, strict=True))
        sizes, decays = zip(*((len([*runs]), key[1]) for key, runs in settings), strict=True)
        self.groups = tuple(zip(accumulate(sizes), decays, strict=True))

    def update(
        self, weights: Weights, gradients: Weights, step: Tensor, rates: Tensor, decays: Tensor
    ) -> None:
        """Take step number `step` [1], counted from 1, with `rates` [P] and weight `decays` [P]."""
        step = step.float().squeeze()
        state = [
            [tensors[name].contiguous() for name in self.first_moments]
            for tensors in (weights, gradients, self.first_moments, self.second_moments)
        ]
        if kernels := operators.get_triton_kernels(rates):
            kernels.update_adam(state, step, rates, decays, BETAS, EPSILON)
            return
        rates, start = rates.float() if rates.is_cuda else rates, 0
        for stop, decay in self.groups:
            group = state
            if len(self.groups) > 1:
                group = [[tensor[start:stop] for tensor in tensors] for tensors in state]
            torch._fused_adam_(
                group[0], group[1], group[2], group[3], [], [step] * len(group[0]),
                lr=rates[start], weight_decay=decay, beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON,
                amsgrad=False, maximize=False,
            )  # fmt: skip
            start = stop
