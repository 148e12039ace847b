import subprocess
import sys

HANGS = """
import signal, threading

def test_hangs():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    threading.Event().wait()
"""


def test_a_test_that_hangs_and_ignores_signals_ends_its_run_with_a_stack_dump(tmp_path, pytestconfig):
    (tmp_path / "test_it.py").write_text(HANGS)
    command = [sys.executable, "-m", "pytest", "-c", pytestconfig.inipath, "-o", "timeout=1", "test_it.py"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    assert float(pytestconfig.getini("timeout")) > 0
    assert done.returncode == 1 and "line 6, in test_hangs" in done.stdout
