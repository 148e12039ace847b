"""`verl-compat run train.sh`, with a real shell."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import verl_compat
from verl_compat.launch.shell import script

RUN = [sys.executable, "-m", "verl_compat", "run"]
JOB = "import json, sys\nprint(json.dumps([sys.argv[1:], sys.stdout.write_through]))\nif False:\n    import verl"
OLD, NEW = "critic.model.fsdp_config.param_offload=True", "critic.fsdp.param_offload=True"


@pytest.fixture(autouse=True)
def tools_on_the_path(project, monkeypatch):
    # It prints what the real command would send to the cluster.
    ray = project.write("bin/ray", f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    ray.chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(ray.parent), str(Path(sys.executable).parent), os.defpath]))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def run(project, text, *arguments, options=("--from", "0.6.1")):
    project.write("train.sh", text)
    return subprocess.run([*RUN, *options, "train.sh", *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize(
    "start",
    [
        "python3 -u job.py",
        '"$PYTHON" -um job',
        'export PYTHONPATH="$OURS"; exec env A=1 python -u -m job',
    ],
)
def test_each_python_job_is_translated(project, monkeypatch, start):
    project.write("job.py", JOB)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("OURS", str(Path(verl_compat.__file__).parents[1]))
    is_new = not verl_compat.has("legacy_workers")
    result = run(project, f'{start} {OLD if is_new else NEW} "$@"', "a b;$(c)", options=())
    assert json.loads(result.stdout) == [[NEW if is_new else OLD, "a b;$(c)"], True]
    assert "No verl job" not in result.stderr


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
def test_the_command_of_a_project_that_we_fix_is_a_job(project):
    text = "import os\nprint(os.environ['VERL_USE_EXTERNAL_MODULES'])\nif False:\n    from trinity.cli import launcher"
    project.write("bin/trinity", f"#!{sys.executable}\n{text}").chmod(0o755)
    assert "verl_compat.aliases.autoload" in run(project, "trinity run --config job.yaml", options=()).stdout


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
def test_an_installed_command_is_found_by_its_name(project):
    assert subprocess.check_output([*RUN, "pytest", "--version"], text=True).startswith("pytest ")


def test_other_programs_run_as_they_are_and_the_user_is_told(project, monkeypatch):
    project.write("mine/sitecustomize.py", "print('mine')")
    project.write("helper.py", "import sys; print(sys.orig_argv[1:])")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["mine", str(Path(verl_compat.__file__).parents[1])]))
    result = run(project, "python helper.py a\npython -c 'print(2)'\nexit 7")
    assert result.returncode == 7
    assert "mine\n['helper.py', 'a']\nmine\n2\n" in result.stdout
    assert "No verl job was seen in train.sh" in result.stderr


@pytest.mark.parametrize(
    ("entry", "before", "after"),
    [
        ("-- python3 -m mine.main a=1", ["--", "python3"], ["-m", "mine.main", "a=1"]),
        ("-- A=1 /opt/python -u main.py", ["--", "A=1", "/opt/python", "-u"], ["main.py"]),
        ("bash inner.sh 'a b'", ["python3"], ["inner.sh", "a b"]),
    ],
)
def test_a_submitted_job_starts_through_run_on_the_cluster(project, entry, before, after):
    result = run(project, f"ray job submit --no-wait {entry}", options=["--from", "0.6.1", "--like", "0.7"])
    ours = ["-m", "verl_compat", "run", "--from=0.6.1", "--like=0.7.0"]
    assert json.loads(result.stdout) == ["job", "submit", "--no-wait", *before, *ours, *after]


@pytest.mark.parametrize(("options", "status"), [((), 1), (("--allow-loss",), 0)])
def test_a_script_in_which_no_job_was_seen_has_failed(project, options, status):
    assert run(project, "true", options=options).returncode == status


@pytest.mark.parametrize("text", ["python3 -m verl_compat run --help", "python3 -m verl.nowhere 2>/dev/null &"])
def test_a_job_with_its_own_run_or_in_the_background_is_seen(project, text):
    assert run(project, text).returncode == 0


def test_a_submitted_job_that_cannot_be_read_is_not_sent(project):
    result = run(project, "ray job submit -- ./launch")
    assert (result.returncode, result.stdout) == (2, "")
    assert "is neither `python ...` nor `bash SCRIPT.sh`" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "source env/bin/activate\nexport PYTHONPATH=.",
        "true\npython3 -I -m mine.main",
        "exit\ndocker run image \\\n python3 -m verl.trainer.main_ppo",
        "exit\nenv -i python3 main.py actor_rollout_ref.rollout.n=2",
        ". ./setup.sh\nexport PYTHONPATH=.",
    ],
)
def test_a_script_whose_job_would_start_unseen_is_refused(project, text):
    project.write("setup.sh", "export PATH=env/bin:$PATH")
    result = run(project, f"echo started\n{text}")
    assert (result.returncode, result.stdout) == (1, "")
    assert "problem: train.sh:3: " in result.stderr


def test_the_script_gets_the_signals(project):
    project.write("train.sh", "trap 'exit 5' TERM\necho\nwhile true; do sleep 0.05; done")
    with subprocess.Popen([*RUN, "train.sh"], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 5


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_one_interrupt_reaches_the_job_once(project, kill):
    # It ends at the second signal, which follows any copy of the first.
    code = "signal.pthread_sigmask(signal.SIG_BLOCK, both := {2, 15})\nprint(flush=True)\n"
    project.write("job.py", f"import signal\n{code}while signal.sigwait(both) == 2:\n    print('one', flush=True)")
    project.write("train.sh", "exec python job.py")
    with subprocess.Popen([*RUN, "train.sh"], stdout=subprocess.PIPE, start_new_session=True) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGSTOP)  # so that a copy cannot merge with the signal itself
        kill(job.pid, signal.SIGINT)
        first = job.stdout.readline() if kill is os.killpg else b""
        job.send_signal(signal.SIGCONT)
        first = first or job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert first + job.stdout.read() == b"one\n"


@pytest.mark.parametrize("name", ["job.slurm", "JOB.SH", "job"])
def test_each_script_that_check_knows_runs_in_a_shell(project, name):
    project.write(name, "#!/usr/bin/env bash\nexit $((3 + 4))")
    assert subprocess.run([*RUN, name], capture_output=True).returncode == 7


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"#!/bin/bash\r\necho a\r\n", "CRLF"),
        ("echo a".encode("utf-16"), "UTF-16"),
        (b"#!/nowhere/bash\necho a", "#! line"),
        (b'source "$(dirname "$0")/.env"\necho a', ".env has CRLF"),
    ],
)
def test_a_script_that_a_shell_would_misread_is_refused(project, data, cause):
    Path(".env").write_bytes(b"KEY=1\r\n")
    (file := Path("train.sh")).write_bytes(data)
    file.chmod(0o755)
    result = subprocess.run([*RUN, file], capture_output=True, text=True)
    assert result.returncode and not result.stdout and cause in result.stderr


def test_its_folder_is_private_and_stays_while_the_script_goes_on(project):
    os.mkfifo("go")
    late = "(read < go; python -c 'print(7)' > late) > /dev/null 2>&1 &"
    folder = Path(run(project, f"python -V >&2; command -v python\n{late}\nexit 3").stdout.strip()).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    Path("go").write_text("\n")
    while folder.exists():
        time.sleep(0.02)
    assert Path("late").read_text() == "7\n"


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="only Linux tells how a disk is mounted")
def test_the_wrappers_avoid_a_disk_where_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "statvfs", lambda place: SimpleNamespace(f_flag=os.ST_NOEXEC * (place != "/tmp")))
    shutil.rmtree(folder := script._folder_of_wrappers())
    assert folder.parent == Path("/tmp")
    monkeypatch.setattr(os, "statvfs", lambda place: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(verl_compat.ConfigError, match="Set TMPDIR"):
        script._folder_of_wrappers()


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
def test_a_job_that_a_launcher_starts_through_another_file_is_translated(project, newer_keys):
    project.write("job.py", JOB)
    project.write("main.py", "import job")
    start = f"subprocess.run([sys.executable, 'main.py', {OLD!r}])"
    project.write("launcher.py", f"import subprocess, sys\n{start}\nif False:\n    import verl")
    assert json.loads(run(project, "python launcher.py", options=()).stdout)[0] == [NEW]


def test_a_job_that_shows_itself_only_as_it_imports_verl_is_stopped(project):
    project.write("main.py", "__import__('verl')\nprint('trains')")
    result = run(project, f"python main.py {OLD}")
    assert (result.returncode, result.stdout) == (2, "")
    assert "Not started. 'main.py' imports verl" in result.stderr
