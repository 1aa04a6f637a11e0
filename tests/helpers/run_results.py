"""Read and compare `RunResult` objects."""

import pytest


def get_curve(result, metric, stage="meta"):
    return {p.step: p.value for p in result.curves if (p.stage, p.metric) == (stage, metric)}


def assert_same_run(result, expected, tolerance=1e-7):
    assert [point[:3] for point in result.curves] == [point[:3] for point in expected.curves]
    values = [point.value for point in expected.curves]
    assert [point.value for point in result.curves] == pytest.approx(values, abs=tolerance)
    assert (result.error, result.episodes) == (None, expected.episodes)
    assert result.test_acc == pytest.approx(expected.test_acc, abs=tolerance)


def assert_different_run(result, other):
    assert (result.error, other.error) == (None, None)
    with pytest.raises(AssertionError):
        assert_same_run(result, other)
