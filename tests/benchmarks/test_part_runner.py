"""The GPU check continues after a part that fails or hangs."""

import json
import subprocess
import sys
from contextlib import suppress

import psutil

from benchmarks.part_runner import Part, format_summary, run_parts


def create_part(name, source, timeout_seconds=60):
    return Part(name, [sys.executable, "-c", source], timeout_seconds)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_parts_after_a_failure_run_and_all_are_reported(tmp_path, capsys):
    failing = create_part("failing", "print('partial result'); raise ValueError('the cause')")
    passing = create_part("passing", "import sys; print('result'); sys.stderr.write('detail')")
    results = run_parts([[failing], [passing]], tmp_path, 120)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [(part["status"], part["exit_code"], part["lines"]) for part in summary] == [
        ("failed", 1, ["partial result"]),
        ("passed", 0, ["result"]),
    ]
    assert format_summary(results).endswith("1 of 2 parts passed")
    output, log = capsys.readouterr().out, (tmp_path / "parts.log").read_text()
    assert "partial result" in output and "ValueError: the cause" in output
    assert "detail" in log and "detail" not in output


def test_a_timeout_kills_the_parts_process_group_and_no_other_process(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.part_runner._GRACE_SECONDS", 0.3)
    hanging = Part("hanging", ["sh", "-c", "trap '' INT; sleep 60 & echo $!; wait"], 1)
    with subprocess.Popen(["sleep", "60"]) as unrelated:
        timed_out, later = run_parts([[hanging], [create_part("later", "")]], tmp_path, 120)
        is_unrelated_running = unrelated.poll() is None
        unrelated.kill()
    assert (timed_out.status, later.status) == ("timed out", "passed")
    assert is_unrelated_running
    assert not is_running(int(timed_out.lines[0]))


def test_the_overall_timeout_ends_the_running_part_and_skips_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.part_runner._GRACE_SECONDS", 0.3)
    batches = [[Part("slow", ["sleep", "60"], 60)], [create_part("later", "")]]
    assert [result.status for result in run_parts(batches, tmp_path, 1.5)] == [
        "timed out",
        "not run",
    ]


def test_the_parts_of_a_batch_overlap_and_the_next_batch_waits(tmp_path):
    def create_shell_part(name, script):
        return Part(name, ["sh", "-c", f'cd "$0"; {script}', str(tmp_path)], 20)

    first = create_shell_part("first", "until [ -e b ]; do sleep 0.05; done; sleep 0.3; touch a")
    second, last = create_shell_part("second", "touch b"), create_shell_part("last", "[ -e a ]")
    results = run_parts([[first, second], [last]], tmp_path, 120)
    assert [result.status for result in results] == ["passed"] * 3
