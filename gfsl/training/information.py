"""How much of its input each layer of an encoder discards (CGFL section 4.3)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gfsl.interfaces import Encoder
from gfsl.nn.layers import BatchNormMode, ForwardContext
from gfsl.packing.batches import FullGraphBatch
from gfsl.packing.device_graph import GraphTensors
from gfsl.packing.pack import Pack
from gfsl.packing.random import create_generator
from gfsl.packing.weights import Weights

BETA = 0.1  # At the optimum, noise moves a linear layer by β / 2 of its variance.
_STEP_COUNT, _INITIAL_RATE = 100, 0.2
_GAUSSIAN_ENTROPY = math.log(2 * math.pi * math.e) / 2


class NoisyBatch(FullGraphBatch):
    """X + ε with ε_i ~ N(0, σ_i² I), for weights whose columns lie in the span of `basis`.

    Only ε's coordinates in that span reach the model, so no noise of the size of X is drawn.
    """

    def __init__(self, graph: GraphTensors, basis: Tensor, coordinates: Tensor) -> None:
        """`basis` [P, d, k] is orthonormal, and `coordinates` [P, N, k] are ε's."""
        super().__init__(graph, len(basis))
        self._basis, self._coordinates = basis, coordinates

    @property
    def narrow_input(self) -> None:
        return None

    def project_features(self, weight: Tensor) -> Tensor:
        projected = super().project_features(weight)
        return torch.baddbmm(projected, self._coordinates, self._basis.mT @ weight)


def compute_discarded_information(
    encoder: Encoder, weights: Weights, pack: Pack
) -> list[dict[str, Any]]:
    """Return H(G|Z) = Σ_i (log σ_i + C) (eqs. 14 and 16) for each layer Z of a pack of one.

    A collection of graphs is represented by one mini-batch.
    """
    pack = Pack.from_runs(pack.runs, pack.graph.sample)
    clean_batch = FullGraphBatch(pack.graph.tensors, 1)
    if encoder.batch_norm_mode is BatchNormMode.BATCH:  # Noise must not change the statistics.
        encoder.compute_layers(
            weights, clean_batch, ForwardContext(pack, None, BatchNormMode.FREEZE)
        )
    context = ForwardContext(pack, None, BatchNormMode.FROZEN)
    input_weights = [weights[name] for name in encoder.input_weight_names if name in weights]
    basis = torch.linalg.qr(torch.cat(input_weights, -1)).Q
    rows = []
    clean_layers = encoder.compute_layers(weights, clean_batch, context)
    for depth, (name, clean_output) in enumerate(clean_layers.items(), 1):

        def compute_output(batch: FullGraphBatch, name: str = name) -> Tensor:
            return encoder.compute_layers(weights, batch, context)[name]

        log_sigma = _fit_noise_scales(pack, basis, compute_output, clean_output)
        entropy = log_sigma.double() + _GAUSSIAN_ENTROPY
        totals = {"discarded": entropy.sum().item(), "per_node": entropy.mean().item()}
        rows.append({"layer_name": name, "depth": depth, "nodes": entropy.numel(), **totals})
    return rows


def _fit_noise_scales(
    pack: Pack,
    basis: Tensor,
    compute_output: Callable[[FullGraphBatch], Tensor],
    clean_output: Tensor,
) -> Tensor:
    """Return the log σ [1, N, 1] that minimizes eq. 15, E‖f(X + ε) − Z‖² / Var Z − β mean(log σ).

    Dividing by the variance of the clean output Z makes layers and models of any scale comparable.
    """
    graph = pack.graph
    variance = clean_output.var(1, correction=0).sum().clamp(min=1e-12)
    squares = graph.host.features.power(2)
    feature_scale = math.sqrt(squares.sum() / math.prod(squares.shape)) or 1
    log_sigma = clean_output.new_full((1, graph.host.num_nodes, 1), math.log(feature_scale * BETA))
    # Small betas, because the gradient's size changes by orders of magnitude as σ does.
    adam = torch.optim.Adam([log_sigma.requires_grad_()], betas=(0.8, 0.9), eps=1e-12)
    generator = create_generator(pack.runs[0].seed, "information", graph.device)
    noise = clean_output.new_empty(1, graph.host.num_nodes, basis.shape[-1])
    for step in range(_STEP_COUNT):
        coordinates = log_sigma.exp() * noise.normal_(generator=generator)
        output = compute_output(NoisyBatch(graph.tensors, basis, coordinates))
        distortion = (output - clean_output).square().sum(-1).mean() / variance
        adam.param_groups[0]["lr"] = _INITIAL_RATE * (1 - step / _STEP_COUNT)
        adam.zero_grad()
        (distortion - BETA * log_sigma.mean()).backward()
        adam.step()
    return log_sigma.detach()
