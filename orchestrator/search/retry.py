"""What follows from failures: how often a run is retried, and when the sweep is aborted."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gfsl.run import RunResult
from orchestrator.records import Cell, PlannedRun

_MIN_FAILED_RUNS, _MIN_FAILED_TRIALS, _MIN_FAILED_CELLS = 8, 8, 32


class FailureType(Enum):
    EXCEPTION = auto()
    TIMEOUT = auto()
    NODE_OUT_OF_MEMORY = auto()
    WORKER_DIED = auto()
    NODE_LOST = auto()


# The likelier a failure is the machine's fault, the more attempts a run gets.
_MAX_ATTEMPTS = {
    FailureType.EXCEPTION: 2,
    FailureType.TIMEOUT: 2,
    FailureType.NODE_OUT_OF_MEMORY: 3,
    FailureType.WORKER_DIED: 3,
    FailureType.NODE_LOST: 10,
}


@dataclass(frozen=True)
class TaskFailure:
    type: FailureType
    reason: str  # Its last line is a summary.


class RetryPolicy:
    """A failed pack is bisected. Only failures of a run that trained alone count against it."""

    def __init__(self) -> None:
        self._failure_counts: Counter[tuple[PlannedRun, FailureType]] = Counter()

    def has_raised(self, planned: PlannedRun) -> bool:
        return self._failure_counts[planned, FailureType.EXCEPTION] > 0

    def split_pack(
        self, pack: list[PlannedRun], failure_type: FailureType, is_attributable: bool = True
    ) -> list[list[PlannedRun]]:
        """Return the packs to try next, or none if the pack is one run that is out of attempts.

        Args:
            pack: The pack that failed.
            failure_type: How it failed.
            is_attributable: False if another pack may have caused the failure.
        """
        if len(pack) == 1:
            self._failure_counts[pack[0], failure_type] += is_attributable
            is_final = self._failure_counts[pack[0], failure_type] >= _MAX_ATTEMPTS[failure_type]
            return [] if is_final else [pack]
        if failure_type is FailureType.TIMEOUT:  # Each bisection would cost the time limit again.
            return [[planned] for planned in pack]
        return [pack[: len(pack) // 2], pack[len(pack) // 2 :]]


class FailureMonitor:
    """Detects that every run fails with one error. One bad trial or cell does not stop the rest."""

    def __init__(self, cells: Collection[Cell], has_successful_run: bool) -> None:
        self._is_disabled = has_successful_run
        self._untried_families = {cell.family for cell in cells}
        self._min_cell_count = min(len(cells), _MIN_FAILED_CELLS)
        self._min_trial_count = min(sum(cell.trials for cell in cells), _MIN_FAILED_TRIALS)
        self._failed_cells: set[Cell] = set()
        self._failed_trials: set[tuple[Cell, int]] = set()
        self._failed_run_count = 0
        self._errors: set[str] = set()

    @property
    def should_abort(self) -> bool:
        return (
            not self._is_disabled
            and not self._untried_families
            and len(self._failed_cells) >= self._min_cell_count
            and len(self._failed_trials) >= self._min_trial_count
            and self._failed_run_count >= _MIN_FAILED_RUNS
        )

    def record_failed_pack(self, pack: Sequence[PlannedRun]) -> None:
        if not self._is_disabled:
            self._failed_cells.update(cells := {planned.cell for planned in pack})
            self._untried_families -= {cell.family for cell in cells}

    def record_results(self, pack: Sequence[PlannedRun], results: Sequence[RunResult]) -> None:
        self.record_failed_pack(pack)
        for planned, result in () if self._is_disabled else zip(pack, results, strict=True):
            self._failed_run_count += 1
            self._failed_trials.add((planned.cell, planned.trial))
            last_line = (result.error or "").strip().rpartition("\n")[2]
            self._errors.add(re.sub(r"\d+", "0", last_line))  # Steps and sizes may differ.
            self._is_disabled |= not result.error or len(self._errors) > 1
