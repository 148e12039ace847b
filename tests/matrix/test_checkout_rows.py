import os
import subprocess
import sys

from verl_compat.catalog import RELEASES
from wheels import MATRIX


def run(script, *arguments, verl=None):
    path = os.pathsep.join(map(str, filter(None, [verl, os.environ.get("PYTHONPATH")])))
    command = [sys.executable, MATRIX / script, *arguments]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def test_traits_that_went_or_came_back_are_listed(tmp_path):
    files = {"version/version": RELEASES[-1], "__init__.py": "", "workers/__init__.py": ""}
    files |= {"workers/fsdp_workers.py": "", "workers/engine_workers.py": ""}
    for name, text in files.items():
        (tmp_path / "verl" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "verl" / name).write_text(text)

    done = run("list_changed_traits.py", verl=tmp_path)

    states = {line.split()[0]: line.split()[-1] for line in done.stdout.splitlines()}
    assert (done.returncode, states["LEGACY_WORKERS"], states["PUSHES_WEIGHTS"]) == (1, "present", "missing")
    assert "ENGINE_WORKERS" not in states


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    done = run("try_checkout.py", tmp_path)
    assert done.returncode == 1 and "verl/version/version" in done.stderr
