"""Which files make up a config, and where each lands. No code of the user's runs.

Hydra sees only the defaults lists. Merging the values as plain dicts is many times faster than in OmegaConf.
"""

from __future__ import annotations

import ast
import os
import posixpath
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from verl_compat.catalog import config_files
from verl_compat.catalog.source import decode, parse
from verl_compat.config.tree import Flat, is_index, leaves, lineage, nest, sections_of
from verl_compat.config.yaml_file import MAX_BYTES, package_of, parse_yaml
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from hydra.core.default_element import InputDefault

_MOST_LOADS = 2000  # defaults lists that name each other twice over double at each level
_MOST_PLAIN = 100
_PATH = r"/?[\w.-]+(?:/[\w.-]+)*"
_ITEM = re.compile(rf"(?P<override>override (?=.*=))?(?P<name>{_PATH})(?:@([\w.]+))?(?:=(?P<option>\S+))?")
#: Hydra copies a defaults list before it changes it, so each is parsed once.
_parsed_lists: dict[str, list[InputDefault]] = {}


class ConfigFile(NamedTuple):
    #: A path on disk, or the catalog's name for one of verl's own.
    place: Path | str
    values: Mapping[str, Any]

    @property
    def search_path(self) -> list[str]:
        listed = self.values.get("hydra.searchpath")
        return [str(item) for item in listed] if isinstance(listed, list) else []


class VerlFolder(NamedTuple):
    release: str
    path: str = config_files.TRAINER

    def file(self, name: str) -> ConfigFile | None:
        place = posixpath.normpath(f"{self.path}/{name.removesuffix('.yaml')}")
        is_there = place in config_files.files(self.release)
        return ConfigFile(place, config_files.values(place, self.release)) if is_there else None

    def has_group(self, name: str) -> bool:
        return f"{self.path}/{name}" in _groups(self.release)


class OwnFolder:
    """A folder of the project's. It reads each file once."""

    def __init__(self, path: Path, edited: Mapping[str, bytes] | None = None) -> None:
        """``edited`` has what to read in place of some files, by their real paths."""
        self.path = path
        self._edited = edited or {}
        self.file = cache(self._read)

    def has_group(self, name: str) -> bool:
        return os.path.isdir(self.path / name)

    def _read(self, name: str) -> ConfigFile | None:
        place = Path(os.path.normpath(self.path / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")))
        if not os.path.isfile(place):
            return None
        try:
            with open(place, "rb") as file:
                data = self._edited.get(os.path.realpath(place)) or file.read(MAX_BYTES + 1)
            values = dict(leaves(parse_yaml(data, str(place))))
            return ConfigFile(place, values | {config_files.PACKAGE: package_of(decode(data))})
        except OSError as error:
            raise ConfigError(f"{place}: {error.strerror}") from error


Folder = VerlFolder | OwnFolder


class Part(NamedTuple):
    file: ConfigFile
    package: str
    #: It was chosen among the files of a group, so the others there would land in the same place.
    is_option: bool

    def values(self) -> Flat:
        prefix = f"{self.package}." if self.package else ""
        unused = ("defaults", "hydra", config_files.PACKAGE)
        return {prefix + key: value for key, value in self.file.values.items() if key.partition(".")[0] not in unused}


@dataclass(eq=False)
class Composition:
    #: In the order in which they are merged.
    parts: list[Part]

    @cached_property
    def values(self) -> Flat:
        layers = [part.values() for part in self.parts]
        merged = {key: value for layer in layers for key, value in layer.items()}
        sections = sections_of(merged) & merged.keys()
        if all(layer.get(key, {}) == {} for layer in layers for key in sections):
            return {key: value for key, value in merged.items() if key not in sections}
        tree: dict[str, object] = {}
        for layer in layers:
            nest(layer, tree)
        return dict(leaves(tree))

    @cached_property
    def own_values(self) -> Flat:
        """The values that come from the project's files."""
        merged: Flat = {}
        for part in self.parts:
            if isinstance(part.file.place, Path):
                merged.update(part.values())
            elif merged:
                for key in part.values().keys() & merged.keys():
                    del merged[key]
        return merged

    @cached_property
    def verl_files(self) -> list[str]:
        """The bare names of those of verl's own files that it takes in."""
        return [posixpath.basename(part.file.place) for part in self.parts if isinstance(part.file.place, str)]

    @property
    def has_trainer(self) -> bool:
        """Whether it has the shape of the PPO trainer's config, from verl or as a copy."""
        return self.declares("actor_rollout_ref.actor") or self.declares("actor_rollout_ref.rollout")

    @cached_property
    def _sections(self) -> frozenset[str]:
        return sections_of(self.values)

    def declares(self, key: str) -> bool:
        """Whether Hydra takes an override of ``key`` with no plus."""
        if key in self.values or key in self._sections:
            return True
        holder = next((name for name in lineage(key) if name in self.values), "")
        return isinstance(self.values.get(holder), list) and is_index(key[len(holder) + 1 :].partition(".")[0])


class MissingConfigError(ConfigError):
    """No folder on the search path has this file."""

    def __init__(self, name: str, holder: Path | None) -> None:
        super().__init__(f"Hydra cannot find the config {name}")
        self.name = name
        #: The project's file whose defaults list names it.
        self.holder = holder


@lru_cache(512)
def compose(
    folders: tuple[Folder, ...], name: str, choices: tuple[str, ...] = (), resolves: bool = False
) -> Composition:
    """The primary config ``name`` on this search path. ``choices`` are overrides that choose from groups.

    A resolver in a defaults list, such as `oc.env`, is called only with ``resolves``.
    """
    if not resolves and _calls_resolver(choices):
        raise ConfigError("an argument chooses a config by a resolver, which is called only when the job starts")
    try:
        return Composition(_PlainLists(folders, choices).parts(name))
    except (_NotPlainError, ConfigError):
        return compose_with_hydra(folders, name, choices, resolves)


class _NotPlainError(Exception):
    pass


class _PlainLists:
    """Follows defaults lists like verl's own, without the time that Hydra takes. It leaves all else to Hydra."""

    def __init__(self, folders: tuple[Folder, ...], choices: tuple[str, ...]) -> None:
        self._folders = folders
        self._chosen = {key: option for key, _, option in (choice.partition("=") for choice in choices)}
        self._known: dict[str, str] = {}
        self._seen: set[tuple[str, str]] = set()

    def parts(self, name: str) -> list[Part]:
        parts = self._walk("", name, None, "")
        if not self._known.keys() >= self._chosen.keys():
            raise _NotPlainError
        return parts

    def _walk(self, folder: str, name: str, package: str | None, around: str) -> list[Part]:
        path = name[1:] if name.startswith("/") else posixpath.join(folder, name)
        file = find(self._folders, path) if re.fullmatch(_PATH, name) else None
        if file is None:
            raise _NotPlainError
        header = file.values.get(config_files.PACKAGE)
        package = _package(around, name, f"_global_.{header}" if package is None and header else package)
        listed = file.values.get("defaults") or []
        is_odd = re.search("_(name|group|here)_", package) or not isinstance(listed, list)
        if is_odd or (path, package) in self._seen or len(self._seen) > _MOST_PLAIN or listed.count("_self_") > 1:
            raise _NotPlainError
        self._seen.add((path, package))
        found: dict[int, list[Part]] = {}
        items = list(enumerate(map(_plain_item, listed if "_self_" in listed else [*listed, "_self_"])))
        # Hydra goes backwards, so that the last choice wins, and leaves those that refer to another to the end.
        for place, item in sorted(items, key=lambda pair: ("${" in (pair[1]["option"] or ""), -pair[0])):
            is_last = all(other["override"] or other["name"] == "_self_" for _, other in items[place:])
            if item["override"] and not is_last:
                raise _NotPlainError
            is_self = item[0] == "_self_"
            found[place] = [Part(file, package, "/" in path)] if is_self else self._item(item, path, package)
        return [part for place in sorted(found) for part in found[place]]

    def _item(self, item: re.Match[str], holder: str, around: str) -> list[Part]:
        folder, (overrides, name, package, option) = posixpath.dirname(holder), item.groups()
        if option is None:
            return self._walk(folder, name, package, around)
        group = name[1:] if name.startswith("/") else posixpath.join(folder, name)
        final = _package(around, f"{name}/", package)
        key = group if final == group.replace("/", ".") else f"{group}@{final or '_global_'}"
        if key in self._known or (key in self._chosen and "${" in option):
            raise _NotPlainError
        if overrides:
            self._chosen.setdefault(key, option)
            return []
        option = re.sub(r"\$\{(\w+)\}", lambda match: self._known.get(match[1], "?"), self._chosen.get(key, option))
        if not re.fullmatch(r"(?!null$|true$|false$)[a-z_][\w-]*", option):
            raise _NotPlainError
        self._known[key] = option
        return self._walk(folder, f"{name}/{option}", package, around)


def _plain_item(item: object) -> re.Match[str]:
    pairs = item.items() if isinstance(item, dict) else ()
    match = _ITEM.fullmatch(item if isinstance(item, str) else " ".join(f"{k}={v}" for k, v in pairs if type(v) is str))
    if match is None or len(pairs) != bool(match["option"]) or "hydra" in match["name"]:
        raise _NotPlainError
    return match


def _package(around: str, name: str, package: str | None) -> str:
    own = posixpath.dirname(name.lstrip("/")).replace("/", ".") if package is None else package
    return ".".join(filter(None, (around, own))).rpartition("_global_")[2].lstrip(".")


def _calls_resolver(value: object) -> bool:
    return "${" in re.sub(r"\$\{[\w./@-]+\}", "", repr(value))


def compose_with_hydra(
    folders: tuple[Folder, ...], name: str, choices: tuple[str, ...] = (), resolves: bool = False
) -> Composition:
    from hydra._internal.defaults_list import create_defaults_list
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException, MissingConfigException
    from omegaconf.errors import OmegaConfBaseException

    repository = _repository(folders, resolves)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            overrides = OverridesParser.create().parse_overrides(list(choices))
            found = create_defaults_list(repository, name, overrides, prepend_hydra=False, skip_missing=True)
    except MissingConfigException as error:
        missing = posixpath.normpath(error.missing_cfg_file or name)
        raise MissingConfigError(missing, _holder(repository.loaded, missing)) from None
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError, RecursionError) as error:
        raise ConfigError(str(error).strip().partition("\n")[0] or type(error).__name__) from None
    files = ((find(folders, default.config_path or ""), default) for default in found.defaults)
    return Composition([Part(file, d.package or "", "/" in (d.config_path or "")) for file, d in files if file])


def find(folders: tuple[Folder, ...], name: str) -> ConfigFile | None:
    return next(filter(None, (folder.file(name) for folder in folders)), None)


def hydra_main(code: str) -> tuple[str, str] | None:
    """The config path and name that a program gives to `hydra.main`, if both are written out."""
    call = re.search(r"^[ \t]*@(hydra\.main\((?:[^()]|\([^()]*\))*\))", code, re.MULTILINE)
    with suppress(SyntaxError, ValueError):
        match parse(call[1] if call else "").body:
            case [ast.Expr(ast.Call(_, arguments, keywords))]:
                given = dict(zip(("config_path", "config_name"), arguments, strict=False))
                given |= {keyword.arg: keyword.value for keyword in keywords if keyword.arg}
                path, name = (ast.literal_eval(given.get(k, "None")) for k in ("config_path", "config_name"))
                return str(path or ""), str(name or "")
    return None


def _holder(loaded: list[ConfigFile], missing: str) -> Path | None:
    """The project's file whose defaults list names ``missing``, or else its group. None if that file is verl's."""
    for part in reversed(missing.removesuffix(".yaml").split("/")):
        for file in reversed(loaded):
            if re.search(rf"[/' ]{re.escape(part)}(\.yaml)?['@/]", repr(file.values.get("defaults"))):
                return file.place if isinstance(file.place, Path) else None
    return None


@cache
def _groups(release: str) -> set[str]:
    return {posixpath.dirname(file) for file in config_files.files(release)}


def _repository(folders: tuple[Folder, ...], resolves: bool) -> Any:
    from hydra._internal.config_repository import ConfigRepository
    from hydra.plugins.config_source import ConfigResult
    from omegaconf import OmegaConf

    class Repository(ConfigRepository):
        def __init__(self) -> None:
            self.sources = []
            self.loads = 0
            self.loaded: list[ConfigFile] = []

        def config_exists(self, config_path: str) -> bool:
            return find(folders, config_path) is not None

        def group_exists(self, config_path: str) -> bool:
            return any(folder.has_group(config_path) for folder in folders)

        def load_config(self, config_path: str) -> ConfigResult | None:
            self.loads += 1
            if self.loads > _MOST_LOADS:
                raise ConfigError(f"its defaults lists name more than {_MOST_LOADS} files")
            if (file := find(folders, config_path)) is None:
                return None
            self.loaded.append(file)
            listed = file.values.get("defaults") or []
            if not isinstance(listed, list):
                raise ConfigError(f"the defaults of {config_path} are not a list")
            # Hydra's own groups, such as its logging, are not on this search path.
            kept = [item for item in listed if not re.match(r"\W*(\w+ )?/?hydra/", str(item))]
            if not resolves and _calls_resolver(kept):
                raise ConfigError(
                    f"the defaults of {config_path} use a resolver, which is called only when the job starts"
                )
            if (text := repr(kept)) not in _parsed_lists:
                _parsed_lists[text] = self._create_defaults_list(config_path, OmegaConf.create(kept))
            header = {"package": file.values.get(config_files.PACKAGE)}
            return ConfigResult("", config_path, empty, header, _parsed_lists[text])

    empty = OmegaConf.create()
    return Repository()
