"""CPU time of `verl-compat check` on Trinity 0.6.0 against all releases, beside ast.parse and other checkers.

Each figure is a whole process. The other checkers are measured if they are on the PATH.
"""

import resource
import shutil
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

RUNS = 5
FILES = "import ast, pathlib; files = pathlib.Path().rglob('*.py')\n"
CHECK = [sys.executable, "-m", "verl_compat", "check", "--verl", "all"]


def cpu_seconds(command, folder):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return used() - before


def main(scratch):
    download = ["download", "--quiet", "--no-deps", "--ignore-requires-python", "trinity-rft==0.6.0"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=scratch, check=True)
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        for copy in range(10):
            wheel.extractall(scratch / "ten" / str(copy))
    one = scratch / "ten" / "0"
    jobs = {
        "verl-compat check": (CHECK, one),
        "verl-compat check, ten copies": (CHECK, one.parent),
        "ast.parse, dropping each tree": (
            [sys.executable, "-c", FILES + "for f in files: ast.parse(f.read_bytes())"],
            one,
        ),
        "ast.parse, keeping the trees": (
            [sys.executable, "-c", FILES + "[ast.parse(f.read_bytes()) for f in files]"],
            one,
        ),
        "ruff": (["ruff", "check", "--no-cache", "--isolated"], one),
        "django-upgrade": (["django-upgrade", "--check", *map(str, one.rglob("*.py"))], one),
        "ty": (["ty", "check"], one),
    }
    times = {name: [] for name, (command, _) in jobs.items() if shutil.which(command[0])}
    for _ in range(RUNS):  # in turn, so that a change of load touches all alike
        for name, seconds in times.items():
            seconds.append(cpu_seconds(*jobs[name]))
    for name, seconds in times.items():
        print(f"{name:32}{statistics.median(seconds):6.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
