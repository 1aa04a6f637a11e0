"""Argument parsing, error messages and exit codes."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import RELEASE, api
from orchestrator.cli.main import cli
from tests.helpers.in_process_sweep import run_cli
from tests.helpers.sweeps import FIXTURES

SWEEP = FIXTURES / "format_1"
COMMAND_PATHS = [
    *([name] for name in cli.commands),
    *([group, name] for group in ("cluster", "job") for name in cli.commands[group].commands),
]

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("command_path", COMMAND_PATHS, ids=" ".join)
def test_every_command_has_help(capsys, command_path):
    output = run_cli(capsys, *command_path, "-h")
    assert output.startswith(f"Usage: gfsl-sweep {' '.join(command_path)} ")
    assert output == run_cli(capsys, *command_path, "--help")


def test_every_command_and_launch_option_is_documented():
    text = (Path(__file__).parents[3] / "docs/commands.md").read_text(encoding="utf-8")
    options = [name for p in cli.commands["launch"].params for name in p.opts if name[0] == "-"]
    assert [name for name in (*cli.commands, *options) if f"`{name}" not in text] == []


def test_version(capsys):
    assert run_cli(capsys, "--version") == f"gfsl-sweep {RELEASE}\n"


@pytest.mark.parametrize("group", [[], ["cluster"], ["job"]])
def test_group_without_a_command_shows_its_help_as_an_error(capsys, group):
    assert run_cli(capsys, *group, expect=2) == run_cli(capsys, *group, "-h")


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("lanuch", "unknown command 'lanuch'. Did you mean 'launch'?"),
        ("cluster dwon", "unknown cluster command 'dwon'. Did you mean 'down'?"),
        ("launch", "SPEC"),
        ("launch quickstart --dry", "'--dry-run'"),
        ("launch quickstart --dry-run --out", "See `gfsl-sweep launch --help`"),
        ("launch nothing --out --dry-run", "'--out' requires a value"),
        ("launch quickstart --dry-run --device gpu", "'gpu' is not one of"),
        ("launch quickstart --dry-run --workers -1", "workers"),
        ("launch quickstart --dry-run --cache-size nan", "cache size must be from 0"),
        ("launch quickstart --dry-run --cache-size -1", "cache size must be from 0"),
        ("launch quickstart --dry-run --detach", "--detach needs a job"),
        ("query sweep --formt", "No such option"),
        ("compare a b", "Give a directory and two methods, or two directories."),
        ("cluster kuberay --nodes 0", "'--nodes': 0 is not in the range"),
        ("cluster slurm quickstart --time soon", "'--time': expected an sbatch time"),
        ("cluster slurm quickstart --node 3", "No such option"),
        ("cluster slurm quickstart --device gpu", "'gpu' is not one of"),
        ("cluster slurm quickstart seds=2", "Did you mean 'seeds'?"),
        ("cluster slurm quickstart --address local", "takes no --address"),
        ("job list", "the cluster's --address"),
    ],
)
def test_invalid_input_exits_with_2_and_names_the_cause(capsys, command_line, expected_message):
    message = run_cli(capsys, *shlex.split(command_line), expect=2)
    assert message.startswith("gfsl-sweep: error: ") and expected_message in message


def test_choices_are_case_insensitive(capsys):
    assert run_cli(capsys, "best", "--format", "JSON", SWEEP).startswith("[{")


def test_sql_may_start_with_a_comment(capsys):
    assert run_cli(capsys, "query", SWEEP, "-- a = 1\nSELECT 1 AS a", "--format=csv") == "a\n1\n"


def test_slurm_forwards_the_arguments_of_launch_in_order(capsys):
    arguments = "--time-limit 2h --nodes 3 quickstart --time 30 seeds=2 --out='a b'"
    script = run_cli(capsys, "cluster", "slurm", *shlex.split(arguments))
    assert "--nodes=3\n" in script and "--time=30\n" in script
    assert "launch --time-limit 2h quickstart seeds=2 '--out=a b' --address" in script


def test_interrupt_exits_with_130(capsys, monkeypatch):
    def interrupt(location):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "read_status", interrupt)
    assert run_cli(capsys, "status", SWEEP, expect=130) == ""


def test_closed_pipe_exits_with_141_and_no_message():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, "-m", "orchestrator.cli.main", "--help"]
    process = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (141, b"")


def test_help_imports_no_heavy_package():
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator.cli.main", "launch", "-h"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = set(re.findall(r"\| +([\w.]+)$", import_log, re.MULTILINE))
    heavy_packages = {"duckdb", "numpy", "pyarrow", "pydantic", "ray", "rich", "torch"}
    assert "click" in modules and not modules & heavy_packages
