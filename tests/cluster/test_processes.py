import faulthandler
import os
import signal

from cluster.processes import read_exit_reason, start_session


def crash(connection):
    import numpy  # noqa: F401  (The dump then ends with a list of extension modules.)

    faulthandler.enable()
    os.kill(os.getpid(), signal.SIGSEGV)


def test_crash_is_reported_by_its_signal(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    process, connection = start_session(crash, tmp_path)
    with connection:
        assert process.wait(60) == -signal.SIGSEGV
    assert read_exit_reason(tmp_path) == " (Fatal Python error: Segmentation fault)"
