"""The fixed cost of a launch, against the import of torch and Ray Tune."""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.measure import MODULE_COMMAND, measure_command

_REPEAT_COUNT = 7


def measure_startup(directory: Path) -> Iterator[str]:
    """Alternate the two commands, so that a change of the machine's speed affects both."""
    (spec := directory / "spec.yaml").write_text("grid: {dataset: digits, method: sgc-proto}")
    import_seconds, launch_seconds = [], []
    for index in range(_REPEAT_COUNT):
        launch = [*MODULE_COMMAND, "launch", spec, "--out", directory / str(index)]
        launch_seconds.append(measure_command(launch, sample_memory=False).seconds)
        imports = [sys.executable, "-c", "import torch, ray.tune"]
        import_seconds.append(measure_command(imports, sample_memory=False).seconds)
    launch_median, import_median = median(launch_seconds), median(import_seconds)
    yield (
        f"a launch of one untrained run: {launch_median:.1f} s; importing torch and Ray Tune: "
        f"{import_median:.1f} s; ratio {launch_median / import_median:.2f}"
    )
