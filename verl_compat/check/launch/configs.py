"""Finds the config that a command composes, by the rules of Hydra's command line and search path."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import RELEASES, config_files
from verl_compat.catalog.config_files import PACKAGE
from verl_compat.check.files import read_text
from verl_compat.check.findings import UnreadableError
from verl_compat.check.launch.shell_text import PASSED, UNSEEN, is_known
from verl_compat.check.launch.shell_words import option
from verl_compat.check.project import Project, once_per_project
from verl_compat.config.composition import (
    Composition,
    Folder,
    MissingConfigError,
    OwnFolder,
    VerlFolder,
    compose,
    find,
    hydra_main,
)
from verl_compat.errors import ConfigError

#: Hydra reads it from the current folder, so it works only in a checkout of verl.
CHECKOUT_PATH = re.compile(r"file://(?:\.\.?/)*(verl(?:/\w+)+)/?")
_CHOICE = re.compile(r"(?=\s*~|.*=)\s*[+~]?([\w/-]+)(@[\w.]*)?(=(?!\{)|$)")
_HAS_DEFAULTS = re.compile(rb"^(?:\xef\xbb\xbf)?defaults:(?:[^\n]*\[|(?:\s|#[^\n]*\n)*-)", re.MULTILINE)


class Program(NamedTuple):
    """A module, or else the path of a script."""

    name: str
    is_module: bool

    @property
    def is_verl(self) -> bool:
        return self.is_module and self.name.startswith("verl.")


class Composed(NamedTuple):
    composition: Composition
    #: The arguments that chose from a group.
    choices: tuple[str, ...]
    #: verl's own primary config has a search path that only a checkout can follow.
    needs_checkout: bool
    #: The search path that the job has, as the primary config or an override gives it.
    search_path: tuple[str, ...]


class Configs:
    """It remembers what it has read, so it serves one look at a project."""

    def __init__(self, import_path: Iterable[Path] = ()) -> None:
        self._import_path = list(import_path)
        self.folder = cache(OwnFolder)
        self.composition = cache(compose)
        self.roots = cache(self._roots)
        self.locate = cache(self._locate)
        self.text_of = cache(_text_of)

    def file_of(self, program: Program, near: Path) -> Path | None:
        stem = program.name.replace(".", "/")
        names = [f"{stem}.py", f"{stem}/__main__.py"] if program.is_module else [program.name]
        return next(filter(None, (self.locate(name, near) for name in names)), None)

    def compose(self, program: Program, arguments: Sequence[str], near: Path, release: str) -> Composed:
        """Raises ConfigError, with the reason, if it cannot be told."""
        home, path, name = self._entry(program, near, release)
        path = option(arguments, "--config-path", "-cp") or path
        name = option(arguments, "--config-name", "-cn") or name
        if not name or not is_known(name):
            raise ConfigError("the name of its config is known only when it runs")
        folders = [self._folder(path, home, near, release)]
        if more := option(arguments, "--config-dir", "-cd"):
            folders.append(self._folder(more, None, near, release))
        elif folders == [None]:
            raise ConfigError(f"the folder {_shown(path)} of its config is not in the project")
        given = option([text.lstrip("+") for text in arguments], "hydra.searchpath")
        listed = re.findall(r"""(?:pkg|file)://[^]\s,'"]+""", given) if given else None
        search, paths, needs_checkout = self.search_path(tuple(filter(None, folders)), name, near, release, listed)
        matches = ((text, _CHOICE.match(text)) for text in arguments)
        choices = tuple(text for text, m in matches if m and any(folder.has_group(m[1]) for folder in search))
        if unknown := next((text for text in choices if not is_known(text) or re.search(r"=[^[]*,", text)), None):
            raise ConfigError(f"`{unknown.partition('=')[0]}` chooses among configs as it runs")
        name = name.removesuffix(".yaml")
        others = tuple(text for text in choices if not text.startswith("model_engine="))
        try:
            return Composed(self.composition(search, name, choices), choices, needs_checkout, paths)
        except ConfigError as error:
            if others == choices or isinstance(error, MissingConfigError):
                raise
        # The project has a folder of that name, but this release has no such group. It counts as a key, then.
        return Composed(self.composition(search, name, others), others, needs_checkout, paths)

    def search_path(
        self, folders: tuple[Folder, ...], name: str, near: Path, release: str, listed: list[str] | None = None
    ) -> tuple[tuple[Folder, ...], tuple[str, ...], bool]:
        """``folders`` and those that the search path adds, that path, and whether verl's own needs a checkout."""
        primary = find(folders, name)
        is_verl = listed is None and primary is not None and isinstance(primary.place, str)
        paths = tuple(listed or (primary.search_path if primary else ()))
        added = (self._folder(re.sub(r"\$\{.*\}", UNSEEN, path), None, near, release) for path in paths)
        return (*folders, *filter(None, added)), paths, is_verl and any(map(CHECKOUT_PATH.fullmatch, paths))

    def primary_of(self, file: Path, release: str) -> Path | None:
        """The config that a program of the project names by itself."""
        path, name = hydra_main(self.text_of(file)) or ("", "")
        folder = self._folder(path, file.parent, file.parent, release) if name else None
        return folder.path / f"{name.removesuffix('.yaml')}.yaml" if isinstance(folder, OwnFolder) else None

    def _entry(self, program: Program, near: Path, release: str) -> tuple[Path | str, str, str]:
        """The folder of the program, on disk or below `verl/`, and the path and name of its config."""
        if program.is_verl:
            entry = config_files.entry_points(release).get(program.name)
            if entry is None:
                raise ConfigError(f"{program.name} is not one of verl's Hydra programs")
            home = "/".join(program.name.split(".")[1:-1])
            return home, posixpath.relpath(entry.folder, home), entry.config_name
        if not program.name:
            raise ConfigError("it starts no Python program by name")
        file = self.file_of(program, near)
        if file is None:
            raise ConfigError(f"{_shown(program.name)} is not in the project")
        if (found := hydra_main(self.text_of(file))) is None:
            raise ConfigError(f"{file.name} has no `@hydra.main` whose path and name are written out")
        return file.parent, *found

    def _folder(self, path: str, home: Path | str | None, near: Path, release: str) -> Folder | None:
        """A relative ``path`` starts from ``home``, or with None from the folder in which the job starts."""
        if path.startswith("pkg://"):
            path, home = path.removeprefix("pkg://").replace(".", "/"), None
        path = path.removeprefix("file://")
        is_relative = home is not None and is_known(path[:1]) and not path.startswith(("/", "~"))
        if is_relative and isinstance(home, Path):
            found = Path(os.path.normpath(home / path)) if is_known(path) else None
            return self.folder(found) if found and os.path.isdir(found) else None
        path = posixpath.normpath(f"verl/{home}/{path}") if is_relative else path
        if inside := re.search(r"(?:^|.*/)verl/((?:trainer|experimental)(?:/\w+)*/config)/?$", path):
            own = self.locate(path, near) if inside.start(1) > len("./verl/") and is_known(path) else None
            if own is None or os.path.exists(own.parents[inside[1].count("/")] / "protocol.py"):
                return VerlFolder(release, inside[1])
        found = self.locate(path, near)
        return self.folder(found) if found and os.path.isdir(found) else None

    def _locate(self, path: str, near: Path) -> Path | None:
        """Scripts reach their project through `$PWD` and the like, so what is not known is tried as each root."""
        known = re.split(f"[{UNSEEN}{PASSED}]", path)[-1]
        if known != path and known[:1] not in ("/", ""):
            return None
        places = (root / (known if known == path else known.lstrip("/")) for root in self.roots(near))
        return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)

    def _roots(self, near: Path) -> list[Path]:
        around = [near, *near.parents]
        top = next((folder for folder in around if os.path.exists(folder / ".git")), None)
        top = top or (Path.cwd() if near.is_relative_to(Path.cwd()) else around[:4][-1])
        roots = [*around[: around.index(top) + 1], top / "src"]
        return list(dict.fromkeys([*self._import_path, *roots]))


@once_per_project
def configs_of(project: Project) -> Configs:
    return Configs()


class Placement(NamedTuple):
    #: None if the file's own header decides.
    package: str | None
    composition: Composition


@once_per_project
def placements_of(project: Project) -> Placements:
    programs = (path for path, data in project.files("python").items() if b"hydra.main" in data)
    return Placements(configs_of(project), project.files("yaml"), programs)


class Placements:
    """Where Hydra puts each YAML file of the project, found from the primary configs that take it in."""

    def __init__(self, configs: Configs, files: Mapping[Path, bytes], programs: Iterable[Path]) -> None:
        self._configs = configs
        self._files = files
        self.of: dict[Path, list[Placement]] = {}
        #: The primary configs that take in each file, or would if they composed.
        self.primaries: dict[Path, list[Path]] = {}
        named = {configs.primary_of(program, RELEASES[-1]) for program in programs}
        listing = (path for path, data in files.items() if path in named or _HAS_DEFAULTS.search(data))
        self._groups: set[Path] = set()
        self._by_folder: dict[Path, list[Path]] = {}
        for path in files:
            self._by_folder.setdefault(path.parent, []).append(path)
        for path in sorted(listing, key=lambda path: (path not in named, len(path.parts))):
            if path in named or path.parent not in self._groups:
                self._place(path)

    def compose(self, primary: Path, release: str) -> Composition:
        folders, _, _ = self._configs.search_path(
            (self._configs.folder(primary.parent),), primary.name, primary.parent, release
        )
        # With --config-dir, verl's entry point supplies its own folder.
        search = tuple(dict.fromkeys([*folders, VerlFolder(release)]))
        return self._configs.composition(search, primary.name.removesuffix(".yaml"), ())

    def _place(self, primary: Path) -> None:
        self.primaries.setdefault(primary, []).append(primary)
        for release in reversed(RELEASES):
            try:
                composition = self.compose(primary, release)
            except ConfigError:
                continue
            own = {part.file.place: part for part in composition.parts}
            for file, package, is_option in composition.parts:
                if isinstance(file.place, Path):
                    self.of.setdefault(file.place, []).append(Placement(package, composition))
                    self.primaries.setdefault(file.place, []).append(primary)
                    self._groups |= {file.place.parent} if is_option else set()
                    others = self._by_folder.get(file.place.parent, ()) if is_option else ()
                    # A file that names another class belongs with another backend.
                    kind = f"_target_: {file.values.get('_target_')}".encode()
                    for other in (other for other in others if other not in own):
                        if re.search(rb"(?m)^_target_:", self._files[other]) and kind not in self._files[other]:
                            continue
                        is_alike = file.values[PACKAGE] is None and b"@package" not in self._files[other]
                        self.of.setdefault(other, []).append(Placement(package if is_alike else None, composition))
            break


def _text_of(file: Path) -> str:
    try:
        return read_text(file)
    except UnreadableError:
        return ""


def _shown(text: str) -> str:
    """An address may hold a password or a token."""
    return re.sub(f"[{UNSEEN}{PASSED}]+", "$...", re.sub(r"://.*[@?].*", "://...", text))
