"""The time and memory of `inspect` and `predict` on CSV tables of increasing size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.measure import COMMAND, measure_command
from gfsl.data.catalog import load_dataset

_NODE_COUNTS = (2_000, 20_000, 200_000)
_SPEC = "grid: {dataset: graph, method: [grace, cgfl]}\nset: {max_episodes: 1, pretrain_steps: 1}"


def measure_csv_graph(directory: Path) -> Iterator[str]:
    """Yield each command's cost per graph size. The models are trained on the smallest graph."""
    spec_path, sweep_directory = directory / "a.yaml", directory / "out"
    graph_directory = directory / "graph"
    support_path = graph_directory / "examples.csv"
    spec_path.write_text(_SPEC)
    for node_count in _NODE_COUNTS:
        size_bytes = _write_tables(graph_directory, node_count)
        commands: dict[str, list[str | Path]] = {"inspect": ["inspect", graph_directory]}
        for method in ("grace", "cgfl"):
            model_path = directory / f"{method}.safetensors"
            if node_count == _NODE_COUNTS[0]:
                measure_command([COMMAND, "launch", spec_path, "--out", sweep_directory])
                export_arguments: list[str | Path] = ["export", sweep_directory, method]
                commands[f"export {method}"] = [*export_arguments, "--out", model_path]
            commands[f"predict {method}"] = ["predict", model_path, graph_directory, support_path]
        costs = {
            name: measure_command([COMMAND, *arguments]) for name, arguments in commands.items()
        }
        yield f"{node_count:,} nodes, {size_bytes / 1e6:,.0f} MB: " + ", ".join(
            f"{name} {cost.seconds:.1f} s and {cost.peak_bytes / 1e9:.1f} GB"
            for name, cost in costs.items()
        )


def _write_tables(directory: Path, node_count: int) -> int:
    """Write the node, edge and support tables of a random graph, and return their total bytes."""
    dataset = load_dataset(f"csbm/nodes={node_count}+features=128+degree=14")
    features = pd.DataFrame(dataset.graph.features.toarray()).add_prefix("f")
    label_table = pd.DataFrame({"id": np.arange(node_count), "label": dataset.labels})
    sources, targets = dataset.graph.adjacency.nonzero()
    tables = {
        "nodes": label_table.join(features),
        "edges": pd.DataFrame({"source": sources, "target": targets}),
        "examples": label_table[label_table.label < 5].groupby("label").head(5),
    }
    directory.mkdir(exist_ok=True)
    for name, table in tables.items():
        pyarrow.csv.write_csv(
            pa.Table.from_pandas(table, preserve_index=False), directory / f"{name}.csv"
        )
    return sum(file.stat().st_size for file in directory.iterdir())
