import pytest

from benchmarks.steady_rate import Interval, compute_baseline_rate, compute_sweep_rate
from benchmarks.throughput import get_interval


def create_pack(start, end, size):
    return [Interval(start, end)] * size


def test_a_single_pack_counts_with_its_warm_up():
    assert compute_sweep_rate(create_pack(10, 14, 32)) == 8


def test_the_first_pack_is_excluded_and_idle_time_is_not():
    intervals = create_pack(0, 20, 10) + create_pack(21, 23, 8) + create_pack(24, 25, 2)
    assert compute_sweep_rate(intervals) == 2


def test_a_pack_that_seems_to_overlap_the_previous_one_is_a_later_pack():
    intervals = create_pack(0, 20, 10) + create_pack(19.99, 22, 10)
    assert compute_sweep_rate(intervals) == pytest.approx(10 / 2.01)


def test_concurrent_packs_that_finish_together_do_not_inflate_the_rate():
    first_packs = create_pack(0, 10, 100) + create_pack(0, 10.01, 100)
    assert compute_sweep_rate(first_packs) == pytest.approx(20, rel=0.01)
    second_packs = create_pack(10, 20, 100) + create_pack(10.01, 20.01, 100)
    assert compute_sweep_rate(first_packs + second_packs) == pytest.approx(20, rel=0.01)


def test_the_baselines_workers_add_up_and_one_that_ends_early_costs_nothing():
    workers = [[Interval(5, 6), Interval(6.5, 7)], [Interval(5, 9)]]
    assert compute_baseline_rate(workers) == 1.25


def test_a_stored_run_spans_its_whole_pack():
    assert get_interval({"finished_epoch": 100, "seconds": 0.5, "pack_size": 8}) == (96, 100)
