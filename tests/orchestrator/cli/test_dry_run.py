import socket
from pathlib import Path

import pytest

from tests.helpers.in_process_sweep import get_random_scores, run_cli, run_sweep

pytestmark = pytest.mark.usefixtures("workspace")

DRY_RUN = "launch", "a.yaml", "--dry-run"


@pytest.fixture(autouse=True)
def _spec_file(workspace):
    Path("a.yaml").write_text("grid: {dataset: [toy.npz, digits], method: grace, shot: 3}")


def test_overrides_may_stand_anywhere_among_the_options(capsys):
    arguments = (
        "seeds=2",
        "--device",
        "CPU",
        "search.trials=3",
        "--datasets",
        " toy.npz,",
        "seeds=5",
    )
    output = run_cli(capsys, *DRY_RUN, *arguments)
    assert output.endswith("1 cell, 3 trials, 15 runs on cpu, into sweeps/a\n")
    assert not Path("sweeps").exists()


def test_data_root_option_takes_precedence_over_the_environment(capsys, monkeypatch, workspace):
    monkeypatch.setenv("GFSL_DATA", str(workspace / "from-environment"))
    for name in ("from-environment", "from-option"):
        Path(name).mkdir()
    assert "from-environment" in run_cli(capsys, *DRY_RUN, "grid.dataset=cora")
    output = run_cli(capsys, *DRY_RUN, "grid.dataset=cora", "--data-root", "from-option")
    assert "from-option" in output and "from-environment" not in output


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_unwritable_output_directory_is_refused_even_for_root(capsys):
    assert "cannot write to /proc/a" in run_cli(capsys, *DRY_RUN, "--out", "/proc/a", expect=2)


def test_output_directory_of_a_job_is_not_looked_up_on_this_machine(capsys):
    spec = {"grid": {"dataset": "toy.npz", "method": "grace", "shot": 3}}
    run_sweep("local", spec, get_random_scores)
    assert "already stored" in run_cli(capsys, *DRY_RUN, "--out", "local")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        for out in ("local", "toy.npz/a"):
            output = run_cli(capsys, *DRY_RUN, "--out", out, "--address", address)
            assert output.endswith(f" runs on {address}, into {out}\n")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):  # No connection was made.
            server.accept()
