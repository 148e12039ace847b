import subprocess
import sys

import pytest

HANGS = """
import signal, threading
pytest_plugins = ["exit_timeout"]

def wait_for_ever():
    threading.Event().wait()

def test_ignores_signals():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    wait_for_ever()

def test_leaves_a_thread():
    threading.Thread(target=wait_for_ever).start()
"""


@pytest.mark.parametrize("test", ["test_ignores_signals", "test_leaves_a_thread"])
def test_a_hang_ends_its_run_with_a_stack_dump(tmp_path, pytestconfig, test):
    (tmp_path / "test_it.py").write_text(HANGS)
    command = [sys.executable, "-m", "pytest", "-c", pytestconfig.inipath, "-o", "timeout=1", f"test_it.py::{test}"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    assert float(pytestconfig.getini("timeout")) > 0
    assert done.returncode == 1 and "in wait_for_ever" in done.stdout + done.stderr
