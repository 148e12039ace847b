"""doctor on real verl, with packages taken away. `nox -s plain_install` fixes the real broken installs."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import verl_compat
from verl_compat.doctor.needs import try_imports

UNDECLARED = {"cachetools", "fastapi", "openai", "transfer_queue", "uvicorn"}


def doctor(*arguments, path=None):
    isolated = ["-S"] if path else []
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))} if path else None
    command = [sys.executable, *isolated, "-m", "verl_compat", "doctor", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result


def packages_without(folder, names):
    """A search path like ours, but for ``names``."""
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in names:
            (folder / entry.name).symlink_to(entry)
    return [folder, Path(verl_compat.__file__).parents[1]]


def fixed_by(report):
    return set(shlex.split(report["fix"])[4:])


def test_no_verl_is_a_fault_with_an_install_line(tmp_path):
    result = doctor(path=packages_without(tmp_path, {"verl"}))
    assert result.returncode == 1
    assert "verl is not installed" in result.stdout and "pip install verl==0.9.1 -r" in result.stdout


def test_a_crash_in_an_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "crashes.py").write_text("import os; os._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    errors = try_imports(["json", "absent", "crashes", "csv"]).errors
    assert errors == {
        "json": None,
        "absent": "ModuleNotFoundError: No module named 'absent'",
        "crashes": "Python died with status 9 while importing crashes",
        "csv": None,
    }


@pytest.mark.verl
@pytest.mark.sampled("0.7.1", "0.9.1")
def test_a_good_install_has_no_faults_and_notes_the_missing_engine():
    result = doctor("--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["faults"], report["verl"]["release"]) == (0, [], verl_compat.detect().release)
    assert len(report["modules"]) >= 5 and not any(report["modules"].values())
    has_engine = bool({"vllm", "sglang"} & report["neighbours"].keys())
    assert any("inference engine" in note for note in report["notes"]) != has_engine


@pytest.mark.verl
@pytest.mark.sampled("0.6.1", "0.9.0")
def test_every_fault_is_named_at_once(tmp_path):
    release = verl_compat.detect().release
    if verl_compat.detect().path.parent != Path(sysconfig.get_path("purelib")):
        pytest.skip("the expected faults are those of the wheels")
    # Without torch each import fails at once, and the other faults must be found all the same.
    # Megatron's packages, where they are installed, would fail beside these and add faults of their own.
    path = packages_without(tmp_path, {*UNDECLARED, "numpy", "torch", "transformers", "mbridge", "megatron_core"})
    for name, version in {"numpy": "1.26.4" if release >= "0.9" else "2.2.0", "transformers": "5.10.4"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    expected = {"cachetools", "torch", "datasets", "peft", "tensordict!=0.9.0,<=0.10.0,>=0.8.0"}
    expected |= (
        {"numpy>=2.0.0", "TransferQueue", "transformers!=5.6.0,<5.11,>=5.5.3"}
        if release >= "0.9"
        else {"numpy<2.0.0", "pyarrow<23"}
    )
    # Where version 5 would do, the fault is that ours is an empty folder.
    expected |= {"transformers<5" if release <= "0.7.0" else "transformers"} if release < "0.9" else set()
    expected |= {"openai"} if release == "0.6.1" else set()
    expected |= {"fastapi", "uvicorn"} if release >= "0.8" else set()
    result = doctor("--json", path=path)
    assert (result.returncode, fixed_by(json.loads(result.stdout))) == (1, expected)


@pytest.mark.verl
@pytest.mark.sampled("0.6.1")
def test_an_engine_that_lacks_what_verl_imports_is_a_fault(tmp_path):
    path = packages_without(tmp_path, {"vllm", "numpy", "pyarrow", "torch"})  # so that the trial imports end at once
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm-0.30.0.dist-info").mkdir()
    (tmp_path / "vllm-0.30.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.30.0\n")
    result = doctor(path=path)
    assert result.returncode == 1 and "fault  vllm 0.30.0 has no vllm." in result.stdout
