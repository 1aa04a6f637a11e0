"""The counter-based hash is uniform, independent across its inputs, and reproducible."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from gfsl.packing.random import NOISE_LEVELS, StepRandom

SAMPLE_COUNT, MIN_P_VALUE = 2**16, 1e-5


def draw_noise(
    seeds=(0,), stage="meta", step=0, stream="a", start=0, count=SAMPLE_COUNT, device="cpu"
):
    """Return [seeds, count], shifted to [0, NOISE_LEVELS)."""
    seeds = torch.tensor(seeds, dtype=torch.int32, device=device)
    random = StepRandom(seeds, stage, torch.tensor([step], device=device))
    indices = torch.arange(start, start + count, device=device)[None]
    return random.draw_noise(stream, indices).numpy(force=True) + NOISE_LEVELS // 2


def assert_independent_and_uniform(first, second):
    """Apply a chi-squared test to the joint histogram of the 4 highest bits of both."""
    first_bins, second_bins = (noise.ravel() // (NOISE_LEVELS // 16) for noise in (first, second))
    counts = np.bincount(16 * first_bins + second_bins, minlength=256)
    assert MIN_P_VALUE < stats.chisquare(counts).pvalue < 1 - MIN_P_VALUE


@pytest.mark.parametrize("seed", [0, 1, 2**31 - 1])
def test_noise_is_uniform(seed):
    (noise,) = draw_noise([seed])
    assert noise.min() >= 0 and noise.max() < NOISE_LEVELS
    assert stats.kstest(noise / NOISE_LEVELS, "uniform").pvalue > MIN_P_VALUE
    assert stats.chisquare(np.bincount(noise % 256)).pvalue > MIN_P_VALUE


@pytest.mark.parametrize(
    "change",
    [
        *({"seeds": [seed]} for seed in (1, 2, 2**16)),
        *({"step": step} for step in (1, 2, 100)),
        *({"stream": stream} for stream in ("b", "online/nodes")),
        {"stage": "pretrain"},
        *({"start": lag} for lag in (1, 2, 3, 64, 128, 2**16)),
    ],
    ids=str,
)
def test_noise_is_independent_of_draw_with_one_changed_input(change):
    assert_independent_and_uniform(draw_noise(), draw_noise(**change))


def test_noise_at_one_index_is_independent_across_seeds_and_steps():
    by_seed = draw_noise(range(SAMPLE_COUNT), count=1)
    assert_independent_and_uniform(by_seed[::2], by_seed[1::2])
    by_step = np.array([draw_noise(step=step, count=1) for step in range(4096)])
    assert_independent_and_uniform(by_step[::2], by_step[1::2])


def test_noise_is_equal_in_any_pack_and_on_any_device(device):
    packed = draw_noise([4, 9, 4], step=3, count=21, device=device)
    expected = np.concatenate([draw_noise([seed], step=3, count=21) for seed in (4, 9, 4)])
    assert np.array_equal(packed, expected)
    assert not np.array_equal(packed[0], packed[1])
    assert not np.array_equal(packed, draw_noise([4, 9, 4], step=3, stream="b", count=21))


def test_run_indices_select_the_same_noise():
    random = StepRandom(torch.tensor([4, 9], dtype=torch.int32), "meta", torch.tensor([3]))
    indices, run_indices = torch.tensor([5, 0, 5, 2]), torch.tensor([1, 0, 0, 1])
    expected = random.draw_noise("a", torch.arange(6)[None])[run_indices, indices]
    assert torch.equal(random.draw_noise("a", indices, run_indices), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mask_is_zero_at_each_runs_rate(dtype):
    random = StepRandom(torch.arange(4, dtype=torch.int32), "meta", torch.tensor([0]))
    rates = torch.tensor([[0], [0.1], [0.7], [1]], dtype=dtype)
    mask = random.draw_mask("a", torch.arange(SAMPLE_COUNT)[None], rates)
    assert mask.unique().tolist() == [0, 1] and mask[0].all() and not mask[3].any()
    assert_close(1 - mask.mean(1, keepdim=True), rates, atol=0.01, rtol=0)
