import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.measure import COMMAND
from tests.helpers.in_process_sweep import run_cli

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(
    ("command_line", "expected_lines"),
    [
        ("la", ["plain,launch"]),
        ("cluster k", ["plain,kuberay"]),
        ("launch a.yaml --dr", ["plain,--dry-run"]),
        ("launch a.yaml seeds=2 --device c", ["plain,cpu", "plain,cuda"]),
        ("table a b --format la", ["plain,latex"]),
        ("launch qu", ["plain,queue.yaml", "plain,quickstart"]),
        ("launch specs/a", ["file,specs/a"]),
        ("cluster slurm --nodes 2 quic", ["plain,quickstart"]),
        ("launch a.yaml --datasets cora,digit-", ["plain,cora,digit-graphs"]),
        ("launch a.yaml --out sw", ["dir,sw"]),
        ("status sw", ["dir,sw"]),
        ("export sweep --plugin my", ["file,my"]),
        ("inspect cites", ["plain,citeseer"]),
        ("list gra", ["plain,grace"]),
        ("list grace/no-ca", ["plain,grace/no-cal"]),
        ("list gcn/", []),
        ("unknown x", []),
    ],
)
def test_last_word_is_completed(capsys, monkeypatch, command_line, expected_lines):
    Path("queue.yaml").touch()
    monkeypatch.setenv("_GFSL_SWEEP_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"gfsl-sweep {command_line}")
    monkeypatch.setenv("COMP_CWORD", str(len(command_line.split())))
    assert run_cli(capsys).split() == expected_lines


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_script_is_generated(capsys, monkeypatch, shell):
    monkeypatch.setenv("_GFSL_SWEEP_COMPLETE", f"{shell}_source")
    assert f"_GFSL_SWEEP_COMPLETE={shell}_complete" in run_cli(capsys)


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_with_the_documented_setup():
    script = """
        eval "$(_GFSL_SWEEP_COMPLETE=bash_source "$0")"
        read -ra registration <<<"$(complete -p gfsl-sweep)"
        COMP_WORDS=(gfsl-sweep launch quic) COMP_CWORD=2
        "${registration[-2]}" "$0"
        echo "${COMPREPLY[@]}"
    """
    process = subprocess.run(["bash", "-c", script, COMMAND], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("quickstart\n", "")
