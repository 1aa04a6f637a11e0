import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.false_positives import simulate_p_values
from orchestrator.reporting.statistics import adjust_holm


def test_false_positive_rate_is_near_five_percent_unlike_that_of_naive_tests():
    rng = np.random.default_rng(1)
    rejections = [np.less(simulate_p_values(rng, 15, 5, 5), 0.05) for _ in range(600)]
    rate_by_splits, rate_by_seeds, rate_by_episodes = np.mean(rejections, 0)
    assert 0.025 < rate_by_splits < 0.075 and 0.15 < rate_by_seeds < rate_by_episodes
    power = np.mean([simulate_p_values(rng, 15, 5, 5, gain=0.03)[0] < 0.05 for _ in range(50)])
    assert power > 0.8


@given(st.lists(st.floats(0, 1), max_size=8), st.floats(0.001, 0.999))
def test_holm_adjustment_matches_the_step_down_rule(values, level):
    expected_rejections = []
    for index, value in enumerate(sorted(values)):
        if value * (len(values) - index) >= level:
            break
        expected_rejections.append(value)
    pairs = zip(values, adjust_holm(values), strict=True)
    assert sorted(value for value, adjusted in pairs if adjusted < level) == expected_rejections
