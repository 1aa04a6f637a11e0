"""PackedAdam against torch.optim.Adam."""

import torch
from torch.testing import assert_close

from gfsl.packing.optimizer import PackedAdam
from gfsl.packing.weights import select_runs


def test_each_run_equals_torch_adam_also_after_compaction(device):
    rates, decays = [0.1, 0.1, 0.01, 0.1, 0.03], [0, 0, 0.5, 0.2, 0.2]
    initial = torch.randn(5, 3, 5, generator=torch.Generator().manual_seed(0)).to(device)
    weights, runs = {"w": initial.clone()}, [0, 1, 2, 3, 4]
    optimizer = PackedAdam.from_weights(weights)
    for step in range(1, 7):
        if step == 4:
            runs = [0, 2, 3, 4]
            trees = weights, optimizer.first_moments, optimizer.second_moments
            weights, *moments = (select_runs(tree, runs) for tree in trees)
            optimizer = PackedAdam(*moments)
        settings = [rates[run] for run in runs], [decays[run] for run in runs]
        optimizer.set_groups(*settings)
        gradients, step_number = {"w": weights["w"].cos()}, torch.tensor([step], device=device)
        optimizer.update(weights, gradients, step_number, *map(initial.new_tensor, settings))
    for index, run in enumerate(runs):
        expected = initial[run].clone().requires_grad_()
        adam = torch.optim.Adam([expected], lr=rates[run], weight_decay=decays[run])
        for _ in range(6):
            adam.zero_grad()
            expected.sin().sum().backward()
            adam.step()
        assert_close(weights["w"][index], expected)
