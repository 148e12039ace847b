"""Finds the verl that a job keeps, and makes `import verl` give it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from verl_compat.catalog.releases import parse_release, read_ranges, span
from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed.detection import Installation, _installation
from verl_compat.installed.source import KEPT
from verl_compat.kept_verl import cache

#: The releases that a job can keep.
KEEPABLE = "0.6.0-0.8.0"
# These may pin the installed verl.
_PINS = ("PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_OVERRIDE")


class Kept(NamedTuple):
    #: It holds `verl/`.
    folder: Path
    #: The release that it is most like.
    release: str


def locate(text: str) -> Kept:
    """`text` is a folder, or else a release. Raises ConfigError unless it is a verl that a job can keep."""
    path = Path(os.path.expanduser(text))
    if not os.path.isdir(path) and re.fullmatch(r"\s*v?\d[\w.]*\s*", text):
        release = _keepable(parse_release(text), f"verl {text.strip()}")
        return Kept(cache.filled(f"verl-{release}", partial(_fetch, release)), release)
    if not text or not os.path.isdir(path):
        raise ConfigError(
            f"{text!r} is no folder. Give the folder that holds your verl/, or a release from {_releases()}."
        )
    folder = holder_of_verl(path)
    if folder is None:
        empty = next((each for each in (path, path / "verl") if is_empty(each)), None)
        raise ConfigError(
            f"{empty} is empty. If it is a git submodule, run `git submodule update --init` first."
            if empty
            else f"{path} has no verl/__init__.py. Give the folder that holds your verl/."
        )
    release = release_in(folder)
    return Kept(folder, _keepable(release, f"The verl in {folder}, which is most like {release},"))


def release_in(folder: Path) -> str:
    return _installation(str(folder / "verl")).release


def holder_of_verl(path: Path) -> Path | None:
    """For that folder itself, the package in it, or a project that has it as its submodule `verl`."""
    path = Path(os.path.abspath(path))
    # A checkout is often named `verl` too, so the deepest package counts.
    for package in (path / "verl" / "verl", path / "verl", path, Path(os.path.realpath(path))):
        if package.name == "verl" and os.path.isfile(package / "__init__.py"):
            return package.parent.resolve()
    return None


def is_empty(folder: Path) -> bool:
    with suppress(OSError):
        return set(os.listdir(folder)) <= {".git"}
    return False


def _keepable(release: str, name: str) -> str:
    if release not in read_ranges(KEEPABLE):
        raise ConfigError(f"{name} cannot be kept. A job can keep {_releases()}.")
    return release


def _releases() -> str:
    return span(read_ranges(KEEPABLE))


def _fetch(release: str, target: Path) -> None:
    """Without its dependencies, which the installed verl's own take the place of."""
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install", "--no-user", "--no-input", "--disable-pip-version-check"]
    elif uv := os.environ.get("UV") or shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable, "--compile-bytecode"]
    else:
        installer = []
    wanted = ["--no-deps", "--only-binary=:all:", f"verl=={release}"]
    advice = f"Run `pip install --target FOLDER {shlex.join(wanted)}` where that works, and keep FOLDER."
    if not installer:
        raise UnavailableError(f"Neither pip nor uv is here to fetch verl {release}. {advice}")
    print(f"verl-compat: Fetching verl {release} into {cache.root()}, once.", file=sys.stderr, flush=True)
    environment = {name: value for name, value in os.environ.items() if name not in _PINS}
    command = [*installer, "--quiet", "--target", str(target), *wanted]
    # The installer says what is wrong, and hides the passwords of its index.
    failed = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=2, check=False).returncode
    if failed or not (target / f"verl-{release}.dist-info").is_dir():
        raise UnavailableError(f"verl {release} could not be fetched. {advice}")


def use(folder: str | Path) -> None:
    """From now on `import verl` and `detect()` give the verl in `folder`, and no `__pycache__` is written."""
    package = Path(folder, "verl").absolute()
    if not (package / "__init__.py").is_file():
        raise UnavailableError(f"The kept verl is not at {package}.", name="verl")
    loaded = getattr(sys.modules.get("verl"), "__file__", None)
    if loaded and not package.samefile(Path(loaded).parent):
        raise ConfigError(f"This process has imported {loaded} already, so it cannot keep the verl in {folder}.")
    os.environ[KEPT] = str(package.parent)
    cache.take_bytecode()
    # The second is from our `sitecustomize`.
    replaced = (_KeptFinder.__name__, "AwaitsKeptVerl")
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ not in replaced]
    # Behind the import hooks, which ask the other finders and wrap what they find.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _KeptFinder(package.parent))


class _KeptFinder:
    """On `sys.path`, even last, a checkout's `tests` would hide a project's that has no `__init__.py`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "verl":
            return PathFinder.find_spec(name, [str(self._folder)])
        if name != "recipe" or not (recipes := self._folder / name).is_dir():
            return None
        # The project's own recipes come first.
        spec = PathFinder.find_spec(name) or ModuleSpec(name, None, is_package=True)
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(dict.fromkeys([*spec.submodule_search_locations, str(recipes)]))
        return spec


def installed_folder(kept: str | Path | None = None) -> Path:
    """The package folder of the verl that serves the rollouts: the newest that Python finds, but for the kept one."""
    kept = kept or os.environ.get(KEPT)
    others = [verl for verl in _every_verl() if not kept or verl.path.resolve() != Path(kept, "verl").resolve()]
    if not others:
        raise UnavailableError(f"No verl is installed for {sys.executable}, other than the kept one.", name="verl")
    return max(others, key=lambda verl: verl.version).path


def _every_verl() -> Iterator[Installation]:
    specs = [PathFinder.find_spec("verl", [entry]) for entry in sys.path]
    # An editable install has a finder of its own there.
    later = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
    specs += [finder.find_spec("verl", None) for finder in later if hasattr(finder, "find_spec")]
    for spec in specs:
        if spec and spec.origin and spec.submodule_search_locations:
            with suppress(UnavailableError):
                yield _installation(spec.submodule_search_locations[0])
