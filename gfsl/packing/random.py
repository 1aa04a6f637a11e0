"""Random numbers that depend on a run's seed and on the name of the draw, and on nothing else."""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gfsl.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

NOISE_LEVELS = 2**24  # float32 represents each level exactly.

# As signed 32-bit integers: 2³² / φ, and the shifts and multipliers of MurmurHash3's finalizer.
_GOLDEN_RATIO = 0x9E3779B9 - 2**32
_MIXING_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))


def create_generator(seed: int, name: str, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator for one named draw outside a step, so that no draw shifts another."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest))


@dataclass(frozen=True, eq=False)
class StepRandom:
    """The random numbers of one step: a hash of seed, stage, step, stream and index.

    It has no state, so a draw is the same on every device, in any pack, and in a replayed capture.
    """

    seeds: Tensor  # [P], int32
    stage_name: str
    step_index: Tensor  # [1]: the number of completed steps

    def draw_noise(self, stream: str, indices: Tensor, run_indices: Tensor | None = None) -> Tensor:
        """Return uniform int32 in [−NOISE_LEVELS / 2, NOISE_LEVELS / 2), one for each index.

        Args:
            stream: The name of the draw within the step.
            indices: [P or 1, ...], or any shape if `run_indices` is given.
            run_indices: The run of each index.
        """
        if run_indices is None:
            keys = self._keys.view(-1, *[1] * (indices.ndim - 1))
        else:
            keys = self._keys.index_select(0, run_indices)
        counters = indices.int() * _GOLDEN_RATIO + _hash_name(stream)
        return _mix_bits(counters ^ keys).bitwise_right_shift_(8)

    def draw_mask(
        self, stream: str, indices: Tensor, rates: Tensor, run_indices: Tensor | None = None
    ) -> Tensor:
        """Return a float mask that is 0 with the probability `rates`, and otherwise 1."""
        noise = self.draw_noise(stream, indices, run_indices)
        # An in-place comparison is vectorized on a CPU, unlike one that creates a bool tensor.
        return noise.to(rates.dtype).ge_((rates - 0.5) * NOISE_LEVELS)

    @cached_property
    def _keys(self) -> Tensor:
        """One for each run, [P]."""
        stage_keys = _mix_bits(self.seeds * _GOLDEN_RATIO + _hash_name(self.stage_name))
        return _mix_bits(stage_keys ^ (self.step_index.int() * _GOLDEN_RATIO))


def _mix_bits(values: Tensor) -> Tensor:
    """Hash int32 `values` in place. The high bits of the result are the best mixed."""
    for shift, multiplier in _MIXING_ROUNDS:
        values.bitwise_xor_(values >> shift).mul_(multiplier)
    return values


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode()) - 2**31
