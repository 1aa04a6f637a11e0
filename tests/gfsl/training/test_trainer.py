"""Divergence, early stopping and the stages of a run."""

from dataclasses import replace

import numpy as np
import pytest

from gfsl.training.trainer import Trainer
from tests.helpers.run_results import assert_same_run, get_curve
from tests.helpers.synthetic_data import create_node_dataset, create_run

DATASET = create_node_dataset((20,) * 6)


@pytest.mark.parametrize(
    ("method", "diverging_values", "reason"),
    [
        ("grace", {"lr": 1e30}, "meta stage"),
        ("cgfl", {"pretrain_lr": 1e30}, "pretrain stage"),
        ("cgfl", {"inner_lr": 1e38}, "validation output"),
    ],
)
def test_divergence_is_reported_and_isolated_to_its_run(method, diverging_values, reason, device):
    trainer = Trainer(create_node_dataset(dtype=np.float32), device)
    before, diverging, after = (
        create_run(method, **values) for values in ({}, diverging_values, {"seed": 1})
    )
    first, failed, last = trainer.train([before, diverging, after])
    assert reason in failed.error and "NaN" in failed.error
    assert (failed.val_acc, failed.test_acc) == (None, None)
    assert np.isfinite([point.value for point in failed.curves]).all()
    assert_same_run(first, trainer.train([before])[0], 2e-3)
    assert_same_run(last, trainer.train([after])[0], 2e-3)
    assert trainer.train([diverging])[0].error == failed.error


@pytest.mark.parametrize("sigma", [1e-3, 1e-12])
def test_small_kernel_sigma_does_not_underflow(sigma):
    (result,) = Trainer(create_node_dataset(dtype=np.float32)).train(
        [create_run("grace", kernel_sigma=sigma)]
    )
    assert result.error is None


@pytest.mark.parametrize("method", ["grace", "cgfl", "gcn"])
@pytest.mark.parametrize("patience", [1, 3])
def test_early_stopping_tests_the_best_validation_weights(method, patience):
    trainer = Trainer(DATASET)
    values = {"lr": 0.03, "patience": patience, "validate_every": 2}
    (result,) = trainer.train([create_run(method, max_episodes=200, **values)])
    scores = get_curve(result, "val_acc")
    best_step = max(scores, key=scores.get)
    assert result.val_acc == scores[best_step]
    assert result.episodes == best_step + 2 * patience
    (truncated,) = trainer.train([create_run(method, max_episodes=best_step, **values)])
    assert result.test_acc == truncated.test_acc


def test_validation_schedule():
    def get_validation_steps(method, **values):
        return list(get_curve(Trainer(DATASET).train([create_run(method, **values)])[0], "val_acc"))

    assert get_validation_steps("grace", max_episodes=7, validate_every=3) == [3, 6, 7]
    assert get_validation_steps("grace", max_episodes=0) == [0]
    assert get_validation_steps("cgfl", max_episodes=4, validate_every=2) == [0, 2, 4]


def test_cgfl_runs_all_its_stages():
    (result,) = Trainer(DATASET).train([create_run("cgfl", pretrain_steps=30)])
    for stage in ("pretrain", "distill"):
        losses = get_curve(result, "loss", stage)
        assert list(losses) == [10, 20, 30]
        assert losses[30] < losses[10]
    assert list(get_curve(result, "loss")) == [1, 2]


def test_runs_of_different_shapes_cannot_share_a_pack():
    with pytest.raises(ValueError, match="one shape"):
        Trainer(DATASET).train([create_run("grace"), create_run("grace", hidden=4)])


def test_pruning_skips_test_and_is_isolated_to_its_run():
    run = create_run("grace", max_episodes=12, lr=0.01)
    (full,) = Trainer(DATASET).train([run])
    scores = list(get_curve(full, "val_acc").values())
    best_of_first_two = max(scores[:2])
    threshold_lists = [(0, best_of_first_two + 0.001), (0, best_of_first_two), (0, 0, 0, 1.1)]
    pruned, *unpruned = Trainer(DATASET).train(
        [replace(run, pruning_thresholds=thresholds) for thresholds in threshold_lists]
    )
    assert (pruned.status, pruned.episodes) == ("pruned", 6)
    assert (pruned.val_acc, pruned.test_acc) == (best_of_first_two, None)
    for result in unpruned:  # A run is not pruned at its last validation.
        assert_same_run(result, full)
