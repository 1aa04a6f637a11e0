"""The false positive rate of `compare`, on simulated scores of two equally good methods."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from orchestrator.reporting.comparison import SIGNIFICANCE_LEVEL
from orchestrator.reporting.statistics import SplitScores, adjust_holm, estimate_mean

# Standard deviations of the difference in accuracy.
_CLASS_STD, _RUN_STD, _EPISODE_STD = 0.03, 0.015, 0.08
_SEED_COUNT, _EPISODE_COUNT = 5, 100
_CELLS_PER_TABLE = 4


def simulate_p_values(
    rng: np.random.Generator,
    class_count: int,
    test_class_count: int,
    split_count: int,
    gain: float = 0,
) -> tuple[float, float, float]:
    """Simulate one comparison of two methods, each of which is better on some classes.

    Args:
        gain: The true difference in accuracy, averaged over all classes.

    Returns:
        The p-value of `compare`, and those of t-tests that treat runs or episodes as independent.
    """
    class_differences = rng.normal(0, _CLASS_STD, class_count)
    class_differences += gain - class_differences.mean()
    test_classes = [
        frozenset(rng.choice(class_count, test_class_count, replace=False))
        for _ in range(split_count)
    ]
    differences = np.array([class_differences[list(classes)].mean() for classes in test_classes])
    differences = differences[:, None, None] + rng.normal(
        0, _RUN_STD, (split_count, _SEED_COUNT, 1)
    )
    differences = differences + rng.normal(
        0, _EPISODE_STD, (split_count, _SEED_COUNT, _EPISODE_COUNT)
    )
    run_differences = differences.mean(2)
    estimate = estimate_mean(
        [
            SplitScores(classes, dict(enumerate(row)))
            for classes, row in zip(test_classes, run_differences, strict=True)
        ]
    )
    by_run, by_episode = (
        float(stats.ttest_1samp(sample.ravel(), 0).pvalue)
        for sample in (run_differences, differences)
    )
    return 1 if estimate.p is None else estimate.p, by_run, by_episode


def measure_false_positives(repeat_count: int = 4000) -> Iterator[str]:
    """Yield the false positive rates for several numbers of classes and splits."""
    rng = np.random.default_rng(0)
    for design in ((7, 2, 5), (15, 5, 3), (15, 5, 10), (70, 15, 5)):
        class_count, test_class_count, split_count = design
        samples = np.array([simulate_p_values(rng, *design) for _ in range(repeat_count)])
        rate, run_rate, episode_rate = (samples < SIGNIFICANCE_LEVEL).mean(0)
        tables = samples[:, 0].reshape(-1, _CELLS_PER_TABLE).tolist()
        holm_rate = np.mean([min(adjust_holm(table)) < SIGNIFICANCE_LEVEL for table in tables])
        yield (
            f"{test_class_count} of {class_count} classes, {split_count} splits: {rate:.1%} "
            f"(any of {_CELLS_PER_TABLE} cells after Holm: {holm_rate:.1%}); "
            f"by seeds {run_rate:.1%}, by episodes {episode_rate:.1%}"
        )
