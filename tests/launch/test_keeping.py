"""`verl-compat run --keep` and `doctor --keep`, up to the start of the job."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path

import pytest
import small_verl
from packaging.version import Version
from small_verl import own_cache  # noqa: F401

import verl_compat
from verl_compat.catalog.neighbours import CORE, Need
from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import Installation
from verl_compat.installed.source import KEPT
from verl_compat.kept_verl import fit, nodes
from verl_compat.launch.keeping import keys_of_fork

COMMAND = [sys.executable, "-m", "verl_compat"]
JOB = "import json, sys, verl\nprint(json.dumps([verl.WHO, *sys.argv[1:]]))"
RECIPE = """
import hydra, verl

@hydra.main(config_path=".", config_name="mine", version_base=None)
def main(config):
    print(config.only_in_fork)

main()
"""
FORK = {
    "verl/trainer/config/ppo_trainer.yaml": "only_in_fork: 1",
    "recipe/mine/main.py": RECIPE,
    "recipe/mine/mine.yaml": "hydra: {searchpath: ['file://verl/trainer/config']}\ndefaults: [ppo_trainer, _self_]",
}

pytestmark = pytest.mark.usefixtures("own_cache", "project")
serves = pytest.mark.sampled("0.9.1")


@pytest.fixture
def kept(project, monkeypatch):
    if not fit.is_pair("0.6.1", verl_compat.detect().release):
        pytest.skip("only verl 0.9 serves a kept one")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    project.write("job.py", JOB)
    return small_verl.write(project.root / "it's; a $fork", more=FORK)


def run(kept, *words):
    result = subprocess.run([*COMMAND, "run", "--keep", kept, *words], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(("option", "advice"), [("--from=0.6.1", "Give one."), ("--like=installed", "name a release")])
def test_options_that_make_no_sense_with_keep_are_refused(project, option, advice):
    result = project.run("run", "--keep", "0.6.1", option, "-m", "mine")
    assert (result.exit_code, advice in result.output) == (2, True)


def test_an_installed_verl_that_cannot_serve_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(small_verl.write(tmp_path, "0.8.0"))])
    with pytest.raises(UnavailableError, match=r"is 0\.8\.0.* needs 0\.9\.0 to"):
        fit.serving_verl(tmp_path / "kept")


def test_a_key_that_only_the_fork_declares_is_its_own(tmp_path):
    config = {"verl/trainer/config/ppo_trainer.yaml": "algorithm: {gamma: 1, rollout_is: true}"}
    fork = Installation(small_verl.write(tmp_path, more=config) / "verl", Version("0.6.1"))
    assert keys_of_fork(fork) == {"algorithm.rollout_is"}


def test_a_package_that_the_kept_verl_imports_must_be_there():
    needs = [Need(CORE, "click", "verl.a"), Need(CORE, "not_here", "verl.b"), Need("sglang", "nor_here", "verl.c")]
    assert [lack.module for lack in fit.lacks("0.6.1", needs, uses_vllm=False)] == ["not_here"]


@pytest.mark.verl
@serves
def test_a_job_gets_its_verl_its_own_arguments_and_one_line(kept, project):
    words = ["critic.fsdp.param_offload=True", "actor_rollout_ref.actor.only_in_fork=1"]
    result = run(kept, "job.py", *words)
    assert json.loads(result.stdout) == ["0.6.1", *words]
    (line,) = result.stderr.splitlines()
    assert all(part in line for part in (str(kept), "transformers 5", "not get the training engines"))
    assert not list(project.root.rglob("__pycache__"))


@pytest.mark.verl
@serves
def test_each_python_of_a_script_gets_the_kept_verl_and_a_recipe_its_config(kept, project):
    small_verl.write(project.root, "0.7.0", {"verl/trainer/config/ppo_trainer.yaml": "only_in_fork: another"})
    project.write("train.sh", "set -e\npython3 -m recipe.mine.main\npython -c 'import verl; print(verl.WHO)'")
    assert run(kept, "train.sh").stdout.split() == ["1", "0.6.1"]


@pytest.fixture
def job_server(tmp_path_factory, monkeypatch):
    """Takes what Ray's own client sends. It unpacks each package into `folder`, and keeps the requests in `jobs`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status=200, **body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def body(self):
            return self.rfile.read(int(self.headers["Content-Length"]))

        def do_GET(self):
            self.answer(200 if self.path == "/api/version" else 404, ray_version=metadata.version("ray"))

        def do_PUT(self):
            zipfile.ZipFile(io.BytesIO(self.body())).extractall(server.folder / Path(self.path).name)
            self.answer()

        def do_POST(self):
            server.jobs.append(json.loads(self.body()))
            self.answer(job_id="1", submission_id="1")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.jobs = tmp_path_factory.mktemp("packages"), []
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("RAY_AUTH_TOKEN", "test")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.verl
@pytest.mark.full
def test_a_submitted_job_brings_its_verl(kept, project, job_server):
    project.write("env.yaml", "{env_vars: {A: '1'}, excludes: [verl, '*.zip']}")
    project.write("train.sh", "ray job submit --no-wait --runtime-env env.yaml -- python job.py")
    run(kept, "train.sh")
    (job,) = job_server.jobs
    variables, modules = job["runtime_env"]["env_vars"], job["runtime_env"]["py_modules"]
    assert variables.keys() == {"A", KEPT, nodes.DIGEST}

    # As Ray starts it, on a node without that folder.
    shutil.rmtree(kept)
    path = os.pathsep.join([*(str(job_server.folder / Path(module).name) for module in modules), *sys.path])
    output = subprocess.check_output(job["entrypoint"], shell=True, env={**os.environ, **variables, "PYTHONPATH": path})
    assert json.loads(output) == ["0.6.1"]


@pytest.mark.verl
@pytest.mark.full
def test_doctor_names_what_a_fork_lacks(kept):
    (kept / "verl/__init__.py").write_text("import not_here")
    result = subprocess.run([*COMMAND, "doctor", "--json", "--keep", "."], capture_output=True, cwd=kept)
    report = json.loads(result.stdout)
    assert (result.returncode, report["keep"]["release"]) == (1, "0.6.1")
    assert report["verl"]["release"] == verl_compat.detect().release
    assert "not_here" in report["fix"]


@pytest.mark.verl
def test_an_older_installed_verl_refuses_to_serve(tmp_path, refused):
    if fit.is_pair("0.6.1", verl_compat.detect().release):
        pytest.skip("this release serves a kept verl")
    with refused(UnavailableError, match=r"needs 0\.9\.0 to"):
        fit.serving_verl(small_verl.write(tmp_path))
