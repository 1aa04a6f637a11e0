"""Runs a second after a worker's one-time work, for `gfsl-sweep` and for the baseline.

Both sides use `compute_rate`: the runs trained between the end of the warm-up and the last result,
divided by that wall-clock time. All idle time in that window counts.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# `finished_at` is the driver's clock, so consecutive packs of one worker can seem to overlap.
_OVERLAP_TOLERANCE = 0.1


class Interval(NamedTuple):
    """When one run was in training, in seconds. All runs of a pack have the pack's interval."""

    start: float
    end: float


def compute_rate(intervals: Sequence[Interval], window_start: float) -> float:
    """Return runs a second from `window_start` to the last result.

    A run in progress at `window_start` counts by the fraction of its interval that remains.
    """
    run_count = sum(
        1.0 if start >= window_start else (end - window_start) / (end - start)
        for start, end in intervals
        if end > window_start
    )
    return run_count / (max(end for _, end in intervals) - window_start)


def find_warm_up_end(intervals: Sequence[Interval]) -> float | None:
    """Return the time of the first result, or None if no pack started after it."""
    first_end = min(end for _, end in intervals)
    has_later_pack = any(
        end > first_end and start >= first_end - _OVERLAP_TOLERANCE * (end - start)
        for start, end in intervals
    )
    return first_end if has_later_pack else None


def compute_sweep_rate(intervals: Sequence[Interval]) -> float:
    """Return the steady rate of a sweep whose warm-up is its first pack.

    If no worker had a second pack, the window starts with the first pack, one-time work included.
    The store does not name a run's worker, so workers that start late or end early lower the rate.
    """
    window_start = find_warm_up_end(intervals)
    if window_start is None:
        window_start = min(start for start, _ in intervals)
    return compute_rate(intervals, window_start)


def compute_baseline_rate(intervals_by_worker: Iterable[Sequence[Interval]]) -> float:
    """Return the sum of the rates of workers that warmed up and then started together."""
    return sum(
        compute_rate(intervals, min(start for start, _ in intervals))
        for intervals in intervals_by_worker
    )
