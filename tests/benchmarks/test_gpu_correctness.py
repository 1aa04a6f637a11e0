"""The GPU check's comparisons, on constructed rows."""

import pytest

from benchmarks.gpu_correctness import compare_scores, find_cuda_test_files, verify_runs
from benchmarks.launching import BenchmarkError

RUN = {"run_id": "a", "method": "grace", "dataset": "cora", "val_acc": 0.8, "test_acc": 0.7}
RUN |= {"status": "done", "device": "cuda", "step_mode": "cuda_graph"}


@pytest.mark.parametrize(
    ("column", "value"), [("status", "failed"), ("device", "cpu"), ("step_mode", "eager")]
)
def test_one_deviating_run_fails_the_launch_check(column, value):
    verify_runs([RUN, RUN], RUN["device"])
    with pytest.raises(BenchmarkError, match=f"{column} is not .* in 1 of 2 runs"):
        verify_runs([RUN, RUN | {column: value}], RUN["device"])


def test_scores_must_be_of_the_same_runs_and_within_the_tolerance():
    line, _ = compare_scores([RUN], [RUN | {"test_acc": 0.69}])
    assert "differ by 1.00 points" in line
    with pytest.raises(BenchmarkError, match="test_acc of grace on cora"):
        list(compare_scores([RUN], [RUN | {"test_acc": 0.65}]))
    with pytest.raises(BenchmarkError, match="different run ids"):
        list(compare_scores([RUN], [RUN | {"run_id": "b"}]))


def test_only_files_with_gpu_tests_are_collected(tmp_path):
    sources = {
        "test_fixture.py": "def test_loss(device): ...",
        "test_marker.py": "pytestmark = skipif(not torch.cuda.is_available())",
        "test_parameter.py": "@parametrize('kind', ['cuda'])\ndef test_loss(kind): ...",
        "test_helper.py": "def create(device): ...\ndef test_page(): create('cuda')",
        "test_option.py": "@parametrize('text', ['--device cuda'])\ndef test_cli(text): ...",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    assert [path.name for path in find_cuda_test_files(tmp_path)] == list(sources)[:3]
