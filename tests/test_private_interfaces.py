"""Private interfaces of Ray, Optuna and torch are used in one module each."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from orchestrator.requirements import get_package_directories

MODULE_FILES = sorted(
    path for package in get_package_directories() for path in package.rglob("*.py")
)
ROOT = Path(__file__).parents[1]


def find_private_names(path):
    """Return the private imports, attributes, keywords and overrides that a module uses."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "os")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                names.add(name)
            case ast.Import() | ast.ImportFrom():
                names.update(re.split(r"[ .,]+", ast.unparse(node).replace("ray.core", "_core")))
            case ast.Constant(value=str(text)):
                names.update(re.findall(r"\b_(?:private|common|raylet|_internal|temp_dir)", text))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_only_the_compatibility_modules_use_private_names():
    defined_names = {"_replace", "_asdict", "_fields", "_make"}  # A named tuple's public members.
    private_names = {}
    for path in MODULE_FILES:
        if path.stem not in ("ray_compat", "optuna_compat"):
            defined_names.update(re.findall(r"(?:def |self\.|^ *)(_\w+)", path.read_text(), re.M))
    for path in MODULE_FILES:
        if names := find_private_names(path) - defined_names:
            private_names[str(path.relative_to(ROOT))] = names
    assert private_names.keys() == {
        "cluster/ray_compat.py",
        "orchestrator/search/optuna_compat.py",
        "gfsl/packing/optimizer.py",
    }


def test_preload_does_not_query_cuda():
    """Ray assigns a worker its GPU after the preload, and CUDA reads that assignment only once."""
    script = (
        "from torch import cuda; del cuda.is_available, cuda.device_count, cuda._lazy_init\n"
        "import orchestrator.execution.preload"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_importing_cluster_imports_no_heavy_package():
    modules = ", ".join(f"cluster.{path.stem}" for path in (ROOT / "cluster").glob("*.py"))
    script = f"import sys, {modules}; print(*{{'ray', 'torch', 'numpy'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
