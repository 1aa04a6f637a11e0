"""GRACE written with PyG's layers: the baseline of the benchmark.

It has the same model, losses and episodes as the packed path. Constants (Â, the gate's input,
the validation episodes) are computed once, and the graph is embedded once for each validation.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GCNConv, TransformerConv
from torch_geometric.utils import add_self_loops

from benchmarks.baseline_training import (
    BaselineModel,
    Scores,
    copy_weights,
    meta_train,
    to_dense_features,
    to_edge_index,
)
from gfsl.data.dataset import Dataset
from gfsl.nn.model import Model
from gfsl.packing.device_graph import DeviceGraph
from gfsl.packing.pack import Pack
from gfsl.packing.weights import Initializer
from gfsl.run import RunConfig

_WEIGHT_NAMES = {
    "conv1.lin.weight": "conv1.weight",
    "conv2.lin.weight": "conv2.weight",
    "project.weight": "high.input",
    "gate1.weight": "gate1.weight",
    "gate2.weight": "gate2.weight",
    **{f"attend.lin_{name}.weight": f"high.{name}" for name in ("query", "key", "value")},
}


class GraceInputs:
    """A graph's tensors on the device, shared by all runs."""

    def __init__(self, dataset: Dataset, device: str) -> None:
        graph, self.device = dataset.graph, device
        self.x, self.edges = to_dense_features(graph, device), to_edge_index(graph, device)
        self.gate_x = torch.from_numpy(graph.gate_input.toarray()).to(device)
        self.looped_edges, _ = add_self_loops(self.edges, num_nodes=graph.num_nodes)


class BaselineGrace(BaselineModel):
    def __init__(self, inputs: GraceInputs, run: RunConfig) -> None:
        super().__init__(run, inputs.device)
        self.inputs = inputs
        feature_count, width = inputs.x.shape[1], int(self.values["hidden"])
        gate_width, dropout = int(self.values["gate_hidden"]), float(self.values["dropout"])
        self.conv1 = GCNConv(feature_count, 2 * width, cached=True, bias=False)
        self.conv2 = GCNConv(2 * width, width, cached=True, bias=False)
        self.norm1 = nn.BatchNorm1d(2 * width, track_running_stats=False)
        self.norm2 = nn.BatchNorm1d(width, track_running_stats=False)
        self.dropout = nn.Dropout(dropout)
        self.project, self.norm = nn.Linear(feature_count, width, bias=False), nn.LayerNorm(width)
        self.attend = TransformerConv(width, width, dropout=dropout, root_weight=False, bias=False)
        self.gate1 = nn.Linear(inputs.gate_x.shape[1], gate_width)
        self.gate2 = nn.Linear(gate_width, 2)
        self.beta = nn.Parameter(torch.tensor(self.values["calibration_beta"]))

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        inputs = self.inputs
        low = self.dropout(self.norm1(self.conv1(inputs.x, inputs.edges)).relu())
        low = self.norm2(self.conv2(low, inputs.edges)).relu()
        residual = self.norm(self.values["residual_lambda"] * (self.project(inputs.x) - low))
        high = self.attend(residual, inputs.looped_edges)
        gate = self.gate2(self.gate1(inputs.gate_x).relu())
        alpha = (gate / self.values["gate_tau"]).softmax(-1)
        return alpha[:, :1] * low + alpha[:, 1:] * high, low, high, alpha

    def compute_logits(self, episodes: Tensor) -> Tensor:
        """Map embeddings [..., way, shot + queries, h] to logits [..., way · queries, way]."""
        prototypes = episodes[..., : self.run.shot, :].mean(-2)
        queries = episodes[..., self.run.shot :, :].flatten(-3, -2)
        distances = torch.cdist(prototypes, queries).square()
        kernel = (-distances / (2 * self.values["kernel_sigma"] ** 2)).softmax(-1)
        prototypes = prototypes + (self.beta.tanh() + 1) / 2 * (kernel @ queries - prototypes)
        return -torch.cdist(queries, prototypes).square()

    def backward(self, episodes: Tensor) -> None:
        (nodes,) = episodes.to(self.device)
        z, low, high, alpha = (tensor[nodes] for tensor in self())
        entropy = -(alpha * alpha.clamp(min=1e-30).log()).sum(-1).mean()
        normalized = functional.normalize(z.flatten(0, 1), dim=-1)
        labels = torch.arange(self.run.way, device=self.device).repeat_interleave(nodes.shape[1])
        diagonal_mask = torch.eye(len(normalized), dtype=torch.bool, device=self.device)
        similarity = (normalized @ normalized.T / self.values["supcon_temperature"]).masked_fill(
            diagonal_mask, -1e9
        )
        contrastive = -similarity.log_softmax(1)[
            (labels[:, None] == labels) & ~diagonal_mask
        ].mean()
        loss: Tensor = (
            functional.cross_entropy(self.compute_logits(z), self.query_labels)
            + self.values["supcon_weight"] * contrastive
            + self.values["gate_entropy_weight"] * entropy
            + self.values["overlap_weight"] * torch.cosine_similarity(low, high, -1).square().mean()
        )
        loss.backward()

    @torch.no_grad()
    def compute_accuracy(self, episodes: Tensor) -> float:
        self.eval()
        predicted = self.compute_logits(self()[0][episodes.to(self.device)]).argmax(-1)
        self.train()
        return (predicted == self.query_labels).double().mean().item()


def train_grace(inputs: GraceInputs, dataset: Dataset, run: RunConfig) -> Scores:
    torch.manual_seed(run.seed)
    model = BaselineGrace(inputs, run).to(inputs.device, inputs.x.dtype)
    initializer = Initializer(
        Pack.from_runs([run], DeviceGraph(dataset.graph, torch.device("cpu"))), "model"
    )
    Model(run.method).initialize(initializer)
    copy_weights(model, initializer.weights, _WEIGHT_NAMES)
    return meta_train(model, dataset)
