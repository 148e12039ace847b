"""Config files, read as OmegaConf reads them, but quickly and within limits."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import IO, Any, NoReturn

import yaml

from verl_compat.config.tree import MAX_DEPTH, MAX_VALUES
from verl_compat.errors import ConfigError

MAX_BYTES = 4 << 20

#: PyYAML may be built without libyaml.
LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DUMPER: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Loader(LOADER):
    pass


class _Dumper(_DUMPER):
    pass


for _side in (_Loader, _Dumper):
    # OmegaConf reads 1e-6 as a number and 2025-01-01 as text. YAML 1.1 has both the other way round.
    _side.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(":timestamp")]
        for first, resolvers in _side.yaml_implicit_resolvers.items()
    }
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a YAML file. Raises OSError if it cannot be read, and ConfigError if it is no config."""
    with open(path, "rb") as file:
        return read_stream(file, os.fspath(path))


def read_stream(file: IO[bytes], name: str) -> dict[str, Any]:
    return parse_yaml(file.read(MAX_BYTES + 1), name)


def parse_yaml(text: bytes, name: str) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        _check_shape(text)
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"{name}, line {error.problem_mark.line + 1}" if error.problem_mark else name
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ConfigError(f"{where}: {error.problem}{context}.{_excerpt(text, error.problem_mark)}") from error
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{name}, line {line}: {error.reason}. Save the file as UTF-8 text.") from error
    except (ValueError, KeyError, AttributeError) as error:
        raise ConfigError(f"{name}: a value does not fit its YAML type: {error}") from error
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{name} holds a {type(settings).__name__}. A config is a mapping of `key: value` lines.")
    return settings or {}


def _excerpt(text: bytes, mark: Any) -> str:
    """The line and the one before it, quoted so that a tab or a no-break space shows."""
    lines = text.decode(errors="replace").splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
    return "".join(f"\n  {line[:100]!r}" for line in lines)


def dump_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


@dataclass
class _Collection:
    anchor: str | None
    nodes_before: int
    characters_before: int
    #: None for a list.
    keys: set[str] | None
    items: int = 0


def _check_shape(text: bytes) -> None:
    """Finds repeated keys, and measures the document with its aliases expanded, before anything is built."""
    nodes = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    parents: list[_Collection] = []
    for event in yaml.parse(text, LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            done = parents.pop()
            sizes[done.anchor] = nodes - done.nodes_before, characters - done.characters_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = bool(parents) and _is_key(event, parents[-1])
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                _refuse(f"*{event.anchor} needs a complete &{event.anchor} before it", event)
            size = sizes[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = int(not is_key), len(event.value)
        else:
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            parents.append(_Collection(event.anchor, nodes, characters, keys))
            size = 1, 0
        nodes, characters = nodes + size[0], characters + size[1]
        if len(parents) > MAX_DEPTH:
            _refuse(f"the nesting passes the limit of {MAX_DEPTH} levels", event)
        if nodes > MAX_VALUES or characters > MAX_BYTES:
            _refuse(f"with aliases expanded, it passes the limit of {MAX_VALUES:,} values or 4 MiB", event)


def _is_key(event: yaml.NodeEvent, parent: _Collection) -> bool:
    parent.items += 1
    if parent.keys is None or parent.items % 2 == 0:
        return False
    if isinstance(event, yaml.ScalarEvent) and event.value != "<<":
        if event.value in parent.keys:
            _refuse(f"{event.value} is set twice in one section", event)
        parent.keys.add(event.value)
    return True


def _refuse(problem: str, event: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
