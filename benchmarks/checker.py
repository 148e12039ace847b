"""CPU time and peak memory of `verl-compat check` and `fix --diff`, each as a whole process.

    python benchmarks/checker.py speed     on Trinity 0.6.0 against all releases, beside ast.parse and other checkers
    python benchmarks/checker.py growth    on inputs of several kinds, and on ten times as much of each
    python benchmarks/checker.py beside CHECKOUT FOLDER...    `check` of this checkout and of another, on each folder

The other checkers are measured if they are on the PATH.
"""

import os
import shutil
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

FILES = "import ast, pathlib; files = pathlib.Path().rglob('*.py')\n"
CHECK = [sys.executable, "-m", "verl_compat", "check", "--verl", "all"]
FIX = [sys.executable, "-m", "verl_compat", "fix", "--diff", "--to", "0.9.1"]
PROGRAM = "import hydra\n@hydra.main('conf', 'job')\ndef main(config): ...\n"
CONFIG = "hydra:\n  searchpath: [pkg://verl.trainer.config]\ndefaults: [ppo_trainer, _self_]\n"


def measure(command, folder):
    """CPU seconds and peak MiB."""
    # As in an ordinary install, the bytecode is cached.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 1) or b"Traceback" in said:
        sys.exit(f"{command[:4]} failed in {folder}: {said.decode()[-500:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def medians(jobs, runs):
    found = {name: [] for name in jobs}
    for _ in range(runs):  # in turn, so that a change of load touches all alike
        for name, job in jobs.items():
            found[name].append(measure(*job))
    return {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in found.items()}


def trinity(scratch):
    download = ["download", "--quiet", "--no-deps", "--ignore-requires-python", "trinity-rft==0.6.0"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=scratch, check=True)
    return zipfile.ZipFile(next(scratch.glob("*.whl")))


def speed(scratch):
    folder = scratch / "trinity"
    trinity(scratch).extractall(folder)
    commands = {
        "verl-compat check": CHECK,
        "ast.parse, dropping each tree": [sys.executable, "-c", FILES + "for f in files: ast.parse(f.read_bytes())"],
        "ast.parse, keeping the trees": [sys.executable, "-c", FILES + "[ast.parse(f.read_bytes()) for f in files]"],
        "ruff": ["ruff", "check", "--no-cache", "--isolated"],
        "django-upgrade": ["django-upgrade", "--check", *map(str, folder.rglob("*.py"))],
    }
    jobs = {name: (command, folder) for name, command in commands.items() if shutil.which(command[0])}
    for name, (seconds, memory) in medians(jobs, 15).items():
        print(f"{name:32}{seconds:6.2f} s{memory:6.0f} MiB")


def beside(other, folders):
    for folder in folders:
        checkouts = {"this checkout": Path(__file__).parents[1], other: Path(other)}
        jobs = {name: (["env", f"PYTHONPATH={path.resolve()}", *CHECK], folder) for name, path in checkouts.items()}
        if next(Path(folder).rglob("*.py"), None):
            jobs["ast.parse"] = [sys.executable, "-c", FILES + "for f in files: ast.parse(f.read_bytes())"], folder
        for name, (seconds, memory) in medians(jobs, 15).items():
            print(f"{Path(folder).name:20}{name:32}{seconds:6.2f} s{memory:6.0f} MiB")


def one_module(size):
    function = "def f{0}():\n    from verl.trainer.main_ppo import create_rl_dataset\n    return create_rl_dataset\n\n"
    return {"a.py": "".join(map(function.format, range(800 * size)))}


def one_script(size):
    job = "python -m verl.trainer.main_ppo \\\n  trainer.nnodes={} \\\n  actor_rollout_ref.actor.grad_clip=0.3\n"
    return {"a.sh": "".join(map(job.format, range(300 * size)))}


def one_config(size):
    own = "".join(f"  key{n}: ${{actor_rollout_ref.actor.grad_clip}}\n" for n in range(1000 * size))
    return {"a.yaml": f"{CONFIG}actor_rollout_ref:\n  actor:\n    grad_clip: 0.3\nmine:\n{own}"}


def many_projects(size):
    """No two have a name in common, so that nothing learnt of one serves the next."""
    files = {}
    for n in range(8 * size):
        files[f"p{n}/main.py"] = PROGRAM
        files[f"p{n}/conf/job.yaml"] = f"{CONFIG}critic:\n  grad_clip: 0.3\nmine{n}: 1\n"
        files[f"p{n}/go.sh"] = f"python main.py actor_rollout_ref.actor.grad_clip=0.3 +trainer.own{n}=1\n"
        files[f"p{n}/base{n}.py"] = (
            f"from verl.trainer.ppo.ray_trainer import RayPPOTrainer\nclass Base{n}(RayPPOTrainer):\n"
            + "".join(f"    def m{k}(self):\n        self.actor_wg.call{n}_{k}()\n" for k in range(50))
        )
        files[f"p{n}/use.py"] = f"from base{n} import Base{n}\nBase{n}(reward_fn=print)\n"
    return files


def growth(scratch):
    wheel = trinity(scratch)
    for size in (1, 10):
        for copy in range(size):
            wheel.extractall(scratch / f"trinity-{size}" / str(copy))
        for make in (one_module, one_script, one_config, many_projects):
            for name, text in make(size).items():
                file = scratch / f"{make.__name__}-{size}" / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
    for kind in ("trinity", "one_module", "one_script", "one_config", "many_projects"):
        for name, command in (("check", CHECK), ("fix --diff", FIX)):
            found = medians({size: (command, scratch / f"{kind}-{size}") for size in (1, 10)}, 3)
            (time, memory), (time10, memory10) = found.values()
            print(
                f"{kind:14}{name:11}{time:6.2f} ->{time10:6.2f} s ({time10 / time:4.1f} times)"
                f"{memory:6.0f} ->{memory10:4.0f} MiB ({memory10 / memory:3.1f} times)"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["beside"] and sys.argv[3:]:
        sys.exit(beside(sys.argv[2], sys.argv[3:]))
    for part in sys.argv[1:] or ["speed", "growth"]:
        if part not in ("speed", "growth"):
            sys.exit(__doc__)
        with TemporaryDirectory() as folder:
            {"speed": speed, "growth": growth}[part](Path(folder))
