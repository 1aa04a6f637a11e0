"""The median rule (Golovin et al. 2017), applied to the first seed of each of a cell's trials."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np

PRUNING_STARTUP_TRIALS = 5  # Nothing is pruned until this many first seeds have finished.
_WARMUP_VALIDATIONS = 2  # No run is pruned at these.
_MAX_CURVES = 100


class MedianThresholds:
    def __init__(self) -> None:
        self._running_maxima: deque[np.ndarray] = deque(maxlen=_MAX_CURVES)

    def add_curve(self, val_accs: Sequence[float]) -> None:
        self._running_maxima.append(np.maximum.accumulate(val_accs))
        vars(self).pop("_medians", None)

    @property
    def thresholds(self) -> tuple[float, ...]:
        """What a first seed's best accuracy must reach by each validation."""
        return (0.0,) * _WARMUP_VALIDATIONS + self._medians[_WARMUP_VALIDATIONS:]

    @property
    def final_threshold(self) -> float:
        """What it must reach in the end, for the trial's other seeds to run."""
        return max(self._medians, default=0.0)

    @cached_property
    def _medians(self) -> tuple[float, ...]:
        """A run that has stopped counts with its best accuracy at all later validations."""
        curves = self._running_maxima
        if len(curves) < PRUNING_STARTUP_TRIALS:
            return ()
        table = np.empty((len(curves), max(map(len, curves))))
        for row, curve in zip(table, curves, strict=True):
            row[: len(curve)], row[len(curve) :] = curve, curve[-1]
        return tuple(np.median(table, 0).tolist())
