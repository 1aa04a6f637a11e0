import subprocess
import sys


def test_importing_the_registry_does_not_import_torch_or_scipy_sparse():
    script = (
        "import sys, gfsl.registry, search_spaces.registry\n"
        "assert not (loaded := {'torch', 'scipy.sparse'} & sys.modules.keys()), loaded"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
