"""Padding, outlier steps and episode blocks do not change what a run computes."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from gfsl.data.dataset import Dataset
from gfsl.data.graph import Graph
from gfsl.data.splits import Phase, split_classes
from gfsl.packing.weights import get_trainable
from gfsl.training.loop import BLOCK_STEP_COUNT
from gfsl.training.meta_training import MetaTrainingStage
from tests.helpers import dense_reference
from tests.helpers.reference_cases import (
    DATASETS,
    NODE_DATASETS,
    TOLERANCES,
    ReferenceCase,
    compute_gradients,
    force_low_rank,
    force_row_selection,
    get_run_weights,
    perturb_weights,
    split_episode,
)
from tests.helpers.run_results import get_curve
from tests.helpers.synthetic_data import create_node_dataset

RUN_VALUES = [{"seed": 0}, {"seed": 1, "split": 3, "dropout": 0.3}, {"seed": 2}]


def assert_nan_is_isolated(compute_losses, weights):
    """Set each run's weights to NaN in turn, and compare the other runs' losses and gradients."""
    losses = compute_losses(weights)
    expected = compute_gradients(losses.sum(), weights) | {"loss": losses}
    for run in range(len(losses)):
        nan_weights = {name: w.clone() for name, w in weights.items()}
        for tensor in nan_weights.values():
            tensor[run] = torch.nan
        losses = compute_losses(nan_weights)
        assert losses[run].isnan()
        actual = compute_gradients(losses.sum(), nan_weights) | {"loss": losses}
        other_runs = [index for index in range(len(losses)) if index != run]
        assert_close(*({n: t[other_runs] for n, t in d.items()} for d in (actual, expected)))


@pytest.mark.parametrize(
    ("method", "task", "options", "is_low_rank"),
    [
        ("grace", "nodes", {}, False),
        ("gpn", "nodes", {}, False),
        ("cgfl/no-pretrain", "nodes", {"second_order": True}, True),
        ("cgfl/no-pretrain", "nodes", {}, False),
        ("cgfl/no-pretrain", "graphs", {"pooling": "mean"}, False),
        ("gin", "graphs", {"pooling": "max"}, False),
    ],
)
@pytest.mark.parametrize(
    ("storage", "selects_rows"),
    [("sparse", True), ("sparse", False), ("dense", True), ("narrow", True)],
)
def test_padding_changes_nothing_and_isolates_nan(
    device, method, task, options, is_low_rank, storage, selects_rows, monkeypatch
):
    force_low_rank(monkeypatch, is_low_rank)
    force_row_selection(monkeypatch, selects_rows)
    case = ReferenceCase(method, RUN_VALUES, device, DATASETS[task][storage], **options)
    weights, random = case.create_weights(), case.create_random("meta", 0)
    episodes = case.draw_episodes(case.components.learner.episodes_per_step)
    exact, padded = (case.compute_losses(weights, episodes, random, factor) for factor in (1, 3))
    assert_close(padded, exact)
    assert_close(*(compute_gradients(losses.sum(), weights) for losses in (padded, exact)))
    assert_nan_is_isolated(lambda w: case.compute_losses(w, episodes, random, 3), weights)


@pytest.mark.parametrize("task", DATASETS)
@pytest.mark.parametrize("storage", NODE_DATASETS)
def test_pretraining_isolates_nan(device, task, storage):
    case = ReferenceCase("cgfl", RUN_VALUES, device, DATASETS[task][storage], pretrain_batch=30)
    online, target = (perturb_weights(case.create_pretraining_weights(name)) for name in "ab")
    random = case.create_random("pretrain", 2)
    assert_nan_is_isolated(lambda w: case.compute_pretraining_losses(w, target, random), online)


def create_hub_dataset():
    """Return a graph whose only edges link one training node of split 0 to 150 nodes."""
    training_classes = split_classes(create_node_dataset(), 0)[Phase.TRAINING]
    dataset = create_node_dataset([70 if c in training_classes else 13 for c in range(6)])
    hub = dataset.members[training_classes[0]][0]
    graph = Graph.from_edges(dataset.graph.features, np.full(150, hub), np.arange(150))
    return Dataset(graph, dataset.labels)


def test_training_equals_torch_adam_across_blocks_and_outlier_steps(device, monkeypatch):
    """The second run stops in the second block, so the pack is compacted there."""
    step_counts, interval = [BLOCK_STEP_COUNT + 15, BLOCK_STEP_COUNT + 5], 2 * BLOCK_STEP_COUNT
    run_values = [
        {"seed": 0, "lr": 0.003, "weight_decay": 0.01, "max_episodes": step_counts[0]},
        {"seed": 1, "lr": 0.001, "weight_decay": 0.0, "max_episodes": step_counts[1]},
    ]
    options = {"layer": "gcn", "validate_every": interval}
    case = ReferenceCase("protonet", run_values, device, create_hub_dataset(), **options)
    capacities, get_step_inputs = [], MetaTrainingStage.get_step_inputs

    def record_capacities(stage, step_index):
        inputs = get_step_inputs(stage, step_index)
        capacities.append(inputs.capacities)
        return inputs

    monkeypatch.setattr(MetaTrainingStage, "get_step_inputs", record_capacities)
    results = case.trainer.train(case.pack.runs, lambda _: [0, 1])
    assert len(set(capacities[:BLOCK_STEP_COUNT])) == 2

    initial_weights, episodes = case.create_initial_weights(), case.draw_episodes(max(step_counts))
    for run, (values, result) in enumerate(zip(case.values, results, strict=True)):
        weights, losses = get_run_weights(initial_weights, run), []
        adam = torch.optim.Adam(
            get_trainable(weights).values(), values["lr"], weight_decay=values["weight_decay"]
        )
        for step in range(step_counts[run]):
            z = dense_reference.embed_items(weights, values, case.x, case.adjacency, True)
            loss = dense_reference.compute_prototypical_loss(
                weights, values, z, *split_episode(episodes[run, step])
            )
            adam.zero_grad()
            loss.backward()
            adam.step()
            losses.append(loss.item())
        assert get_curve(result, "loss") == pytest.approx({step_counts[run]: np.mean(losses)})
        assert_close(safetensors.torch.load(result.weights), weights, **TOLERANCES)
