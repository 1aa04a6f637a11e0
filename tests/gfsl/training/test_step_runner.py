"""The check of a replay, the reuse of captures, and the Triton kernels."""

from itertools import count

import numpy as np
import pytest
import torch

from gfsl.errors import CaptureError
from gfsl.packing import operators
from gfsl.training import loop
from gfsl.training.step_runner import CapturingRunner, enable_triton_kernels
from gfsl.training.trainer import Trainer
from tests.helpers.synthetic_data import create_node_dataset, create_run
from tests.helpers.tracing import TracingBackend

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def run_accumulation(runner, step, step_count):
    with runner.use_for_pack("shape", 1):
        total, output = runner.pin("state", (torch.ones(1), torch.zeros(1)))
        runner.run("accumulate", step, (total, output), output, step_count)
    return output.item()


def double_total(total, output):
    output.copy_(total.mul_(2))


def test_check_leaves_the_state_unchanged():
    assert run_accumulation(CapturingRunner(TracingBackend()), double_total, 5) == 32


@pytest.mark.parametrize("step_count", [1, 2, 3, 4])
def test_check_never_runs_past_the_requested_steps(step_count):
    table = torch.arange(step_count + 1.0)

    def read_next_row(row, output):
        output.copy_(table.index_select(0, row.long()))
        row.add_(1)

    assert (
        run_accumulation(CapturingRunner(TracingBackend()), read_next_row, step_count) == step_count
    )


def test_check_detects_a_frozen_python_value():
    factors = count(2)
    with pytest.raises(CaptureError, match="a replay differs from the eager step"):
        run_accumulation(
            CapturingRunner(TracingBackend()), lambda t, out: out.copy_(t.mul_(next(factors))), 3
        )


def test_check_detects_a_replay_that_skips_the_optimizer(monkeypatch):
    class FaultyBackend(TracingBackend):
        def capture(self, function):
            with monkeypatch.context() as patch:
                patch.setattr(loop.PackedAdam, "update", lambda *_: None)
                return super().capture(function)

    trainer = Trainer(create_node_dataset())
    trainer.runner = CapturingRunner(FaultyBackend())
    with pytest.raises(CaptureError, match="a replay differs"):
        trainer.train([create_run("grace", lr=0.01)])


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(RuntimeError("operation not permitted"), CaptureError), (torch.OutOfMemoryError(), None)],
)
def test_failed_capture_is_a_capture_error_unless_memory_ran_out(error, expected_type):
    class FailingBackend(TracingBackend):
        def capture(self, function):
            raise error

    with pytest.raises(expected_type or type(error)):
        run_accumulation(CapturingRunner(FailingBackend()), double_total, 2)


def test_captures_are_released_for_a_new_shape_or_when_memory_is_nearly_full():
    runner = CapturingRunner(backend := TracingBackend())
    backend.memory_share = 0.5
    assert [run_accumulation(runner, double_total, n) for n in (2, 3)] == [4, 8]
    assert len(backend.traces) == 1
    with runner.use_for_pack("another shape", 1):
        assert not backend.traces
    backend.memory_share = 0.9
    assert run_accumulation(runner, double_total, 2) == 4 and backend.traces
    with runner.use_for_pack("shape", 1):
        assert not backend.traces


@pytest.mark.parametrize("min_compacted_bytes", [0, 2**60])
def test_finished_runs_are_masked_until_the_pack_halves(monkeypatch, min_compacted_bytes):
    monkeypatch.setattr(loop, "_MIN_COMPACTED_BYTES", min_compacted_bytes)
    runs = [create_run("protonet", seed=i, max_episodes=3 * n) for i, n in enumerate([1, 4, 2, 3])]
    trainer = Trainer(create_node_dataset())
    expected_results = trainer.train(runs)
    trainer.runner = CapturingRunner(TracingBackend())
    sizes = []
    bind = loop._bind_state
    monkeypatch.setattr(loop, "_bind_state", lambda s, x: sizes.append(len(x.pack)) or bind(s, x))
    for result, expected in zip(trainer.train(runs), expected_results, strict=True):
        assert [p.value for p in result.curves] == pytest.approx([p.value for p in expected.curves])
        assert result.test_acc == pytest.approx(expected.test_acc)
    assert sizes == ([4] if min_compacted_bytes else [4, 2, 1])


@requires_gpu
def test_cuda_triton_kernels_pass_their_check():
    enable_triton_kernels(torch.device("cuda"))
    assert operators.triton_kernels


@requires_gpu
def test_cuda_capture_works_without_triton(monkeypatch):
    dataset, runs = (
        create_node_dataset(dtype=np.float32),
        [create_run("grace", seed=s) for s in (5, 6, 7)],
    )
    trainer = Trainer(dataset, "cuda", capture=True)
    monkeypatch.setattr(operators, "triton_kernels", None)
    for result, expected in zip(trainer.train(runs), Trainer(dataset).train(runs), strict=True):
        assert result.test_acc == pytest.approx(expected.test_acc, abs=0.02)
