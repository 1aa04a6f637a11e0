"""Corrupt and missing files are reported by every reader, and repaired by a launch."""

import shutil
from pathlib import Path
from random import Random

import pandas as pd
import pytest

import gfsl_sweep
from orchestrator.store.checksums import has_valid_checksum
from orchestrator.store.integrity import SKIP_CORRUPT_VARIABLE, CorruptFileError
from orchestrator.store.reader import SweepReader
from orchestrator.store.writer import SweepWriter
from tests.helpers.in_process_sweep import get_random_scores, run_cli, run_sweep
from tests.helpers.stores import DIRECTORY, WEIGHTS, append_runs, flip_bit, launch_into

PART = "runs/part-00000001.parquet"
CORRUPTIONS = {
    "flipped": lambda path: path.write_bytes(flip_bit(path.read_bytes(), 320)),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-99]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.fixture
def directory(tmp_path):
    with launch_into(SweepWriter(tmp_path / "out")) as writer:
        writer.layout.write(tmp_path / "out" / WEIGHTS, b"weights")
        append_runs(writer, ["gfsl-sweep-crc32:00000000", "b"])  # Resembles the checksum.
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["curves/part-00000001.parquet", "sweep.json", "inventory.json"])
def test_checksum_covers_every_bit(directory, name):
    content = (directory / name).read_bytes()
    assert has_valid_checksum(content)
    assert not any(has_valid_checksum(flip_bit(content, bit)) for bit in range(8 * len(content)))


@pytest.mark.parametrize(
    "name",
    [PART, "runs/part-00000000.parquet", "sweep.json", "inventory.json", str(WEIGHTS)],
)
def test_reader_reports_any_flipped_bit(directory, name):
    content = (directory / name).read_bytes()
    # Random bits, and some in the checksum's prefix, without which a file looks like format 1.
    bits = Random(name).sample(range(8 * len(content)), 10)
    prefix_index = max(content.rfind(b"gfsl-sweep-crc32:"), 0)
    for bit in (*bits, 8 * prefix_index, 8 * prefix_index + 33):
        (directory / name).write_bytes(flip_bit(content, bit))
        with pytest.raises(CorruptFileError, match=f"out/{name} is corrupt"):
            SweepReader(directory).read(WEIGHTS)


def test_every_reading_command_reports_a_corrupt_part(writer, capsys):
    CORRUPTIONS["flipped"](DIRECTORY / PART)
    expected = f"{DIRECTORY / PART} is corrupt (checksum mismatch). A launch moves it aside and"
    for arguments in (
        *([command, DIRECTORY] for command in ("status", "best", "table", "report", "export")),
        ["query", DIRECTORY, "SELECT 1"],
        ["compare", DIRECTORY, DIRECTORY],
        ["rerun", DIRECTORY, "0"],
        ["launch", "a.yaml", "--out", DIRECTORY, "--dry-run"],
    ):
        assert expected in run_cli(capsys, *arguments, expect=2)
    with pytest.raises(CorruptFileError):
        gfsl_sweep.Sweep(DIRECTORY).runs()


def test_detail_table_is_verified_when_a_query_uses_it(directory):
    shutil.rmtree(directory / "curves")
    reader = SweepReader(directory)
    assert len(reader.query("FROM runs").rows) == 2
    with pytest.raises(CorruptFileError, match=r"curves/part-00000000\.parquet is missing"):
        reader.query("FROM runs JOIN Curves USING (run_id)")


def test_other_parts_can_be_read_on_request(writer, capsys, monkeypatch):
    CORRUPTIONS["flipped"](DIRECTORY / PART)
    monkeypatch.setenv(SKIP_CORRUPT_VARIABLE, "1")
    assert len(SweepReader(DIRECTORY).query("FROM runs").rows) == 6
    assert f"warning: {DIRECTORY / PART} is corrupt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "corruption"),
    [
        *(("runs/part-*[1-9].parquet", corruption) for corruption in CORRUPTIONS),
        ("curves/part-*[1-9].parquet", "flipped"),
        ("curves/part-*[1-9].parquet", "deleted"),
        ("runs/part-00000000.parquet", "flipped"),
        ("sweep.json", "flipped"),
        ("sweep.json", "deleted"),
        ("inventory.json", "flipped"),
    ],
)
def test_launch_restores_every_result(workspace, name, corruption):
    grid = {"dataset": "toy.npz", "method": "grace", "shot": 3}
    spec = {"grid": grid, "seeds": 2, "search": {"trials": 2, "sampler": "random"}}
    sql = "SELECT run_id, val_acc, value FROM runs JOIN curves USING (run_id) ORDER BY ALL"
    directory = run_sweep("out", spec, get_random_scores)
    expected_rows = SweepReader(directory).query(sql).rows
    (path,) = directory.glob(name)
    CORRUPTIONS[corruption](path)
    content = path.read_bytes() if path.exists() else None
    with pytest.raises(CorruptFileError, match=f"{path} is (corrupt|missing).* A launch"):
        SweepReader(directory).query(sql)

    with (writer := SweepWriter(directory)).lock():
        run_sweep("out", spec, get_random_scores, writer=writer)
    assert SweepReader(directory).query(sql).rows == expected_rows
    assert len(pd.read_parquet("out/runs")) == len(pd.read_parquet("out/curves")) == 4
    assert content in (None, *(path.read_bytes() for path in directory.glob("damaged/*")))


def test_compaction_does_not_hide_a_part_that_was_lost_during_the_launch(writer):
    (DIRECTORY / PART).unlink()
    with pytest.raises(CorruptFileError, match=f"{PART} is missing"):
        writer.compact()
