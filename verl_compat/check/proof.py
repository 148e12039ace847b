"""Proves the edits of findings before anything is written, and withdraws those that it cannot prove.

It reads the project twice, as it is and as it would be. Each file must parse, each script must do the same but for
the overrides of its jobs, and each job must mean the same.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import RELEASES
from verl_compat.catalog.source import decode, parse
from verl_compat.check import files
from verl_compat.check.findings import Finding, Source, UnreadableError
from verl_compat.check.launch import jobs, shell_words
from verl_compat.check.launch.configs import Configs, Placements
from verl_compat.check.launch.keys import CORRECTION_KEYS
from verl_compat.check.launch.meaning import Job, differences
from verl_compat.check.launch.shell_text import Piece, Text, Word, is_known
from verl_compat.check.launch.yaml_edits import Moves
from verl_compat.check.rewriting import encoded, rewritten
from verl_compat.config.composition import Composition, OwnFolder
from verl_compat.config.moves import spellings
from verl_compat.config.tree import flatten, lineage, nest
from verl_compat.config.yaml_file import parse_documents
from verl_compat.errors import ConfigError

_STARTS_A_JOB = re.compile(r"""\w\.\w+["']?=|--config-|\.(?:ba)?sh\b|\.py\b""")
_FROM_ENV = re.compile(r"""env(?:iron)?(?:\.get)?[:([]\s*["']?(\w+)""")
_MOST_ROUNDS = 8
_MOST_AROUND = 10_000  # a script may lie in a home folder
_OTHER_USE = "a script also uses its place or its text for something else"
_OTHER_MEANING = "a job would get other settings"


class _Doubt(NamedTuple):
    reason: str
    #: The real paths of the files whose edits may be the cause.
    files: frozenset[str]
    #: Where no edit concerns one of these, all are in doubt.
    keys: frozenset[str] = frozenset()


class _Version(Configs):
    """The project, with other contents for some of its files."""

    def __init__(self, edited: Mapping[str, bytes]) -> None:
        super().__init__()
        self.edited = edited
        self.folder = cache(partial(OwnFolder, edited=edited))
        self.placements = Placements(self, {}, ())

    def data_of(self, file: Path) -> bytes:
        return self.edited.get(os.path.realpath(file)) or files.read_bytes(file)


class Proof:
    def __init__(self, sources: Iterable[Source], paths: Iterable[Path], target: str | None) -> None:
        self._sources = {os.path.realpath(s.path): s for s in sources if any(f.edits for f in s.findings)}
        self._releases = [target] if target else RELEASES[::-1]
        self._old = self._new = _Version({})
        self._kinds = {s.path: files.kind_of(s.path, encoded(s, s.text)) for s in self._sources.values()}
        self._primaries: set[Path] = set()
        #: The config files of the jobs that scripts start. Any other primary config counts as a job by itself.
        self._started: set[str] = set()
        self._contents: dict[Path, bytes] = {}
        self._readers = cache(self._readers_of_variables)
        self._add_users(paths)
        #: The files that the proof of each file has read.
        self._needs: dict[Path, set[str]] = {}
        #: Why the edit of a subject in a file was withdrawn.
        self.withdrawn: dict[tuple[Path, str], str] = {}

    def _add_users(self, paths: Iterable[Path]) -> None:
        """Any file of the repository may start an edited script, or take in an edited config."""
        names = {path.name.encode(errors="replace") for path, kind in self._kinds.items() if kind == "shell"}
        has_configs = "yaml" in self._kinds.values()
        given = {Path(os.path.abspath(path)) for path in paths if names or has_configs}
        tops = {_top_of(path) for path in given}
        searches = [files.files_under(path, []) for path in given if os.path.isdir(path)]
        searches += [islice(files.files_under(top, []), _MOST_AROUND) for top in tops - given]
        found: dict[str, dict[Path, bytes]] = {"yaml": {}, "python": {}, "shell": {}}
        for path in {*self._kinds, *chain(*searches)}:
            with suppress(UnreadableError):
                data = self._contents[path] = files.read_bytes(path)
                found.get(kind := files.kind_of(path, data), {})[path] = data
                is_user = has_configs or not names.isdisjoint(re.findall(rb"[\w.+-]+", data))
                if kind in ("shell", "yaml") and is_user and _STARTS_A_JOB.search(decode(data)):
                    self._kinds[path] = kind
        if has_configs:
            programs = (path for path, data in found["python"].items() if b"hydra.main" in data)
            primaries = Placements(self._old, found["yaml"], programs).primaries
            self._primaries = {primary for listed in primaries.values() for primary in listed}

    def _readers_of_variables(self) -> dict[str, set[Path]]:
        """The files that use a variable which they do not set, so that it must come from the environment."""
        readers: dict[str, set[Path]] = {}
        for path, data in self._contents.items():
            text = decode(data)
            unset = set(re.findall(r"\$\{?(\w+)", text)) - set(
                re.findall(r"(\w+)=(?![\"']?\$)", text) if "$" in text else ()
            )
            for name in unset.union(_FROM_ENV.findall(text)):
                readers.setdefault(name, set()).add(path)
        return readers

    def settle(self) -> None:
        """Leaves only the edits that hold together. Call it again after withdrawing one."""
        for rounds in range(len(self._sources) + _MOST_ROUNDS + 1):
            edited = {path: encoded(source, rewritten(source)) for path, source in self._sources.items()}
            changed = {path for path, data in edited.items() if data != self._new.edited.get(path)}
            self._new = _Version(edited)
            doubts: dict[tuple[str, frozenset[str]], set[str]] = {}
            for path in sorted({*self._kinds, *self._primaries}, key=lambda path: (path in self._primaries, path)):
                if path not in self._needs or self._needs[path] & changed:
                    for doubt in self._doubts(path):
                        doubts.setdefault(doubt[:2], set()).update(doubt.keys if rounds < _MOST_ROUNDS else ())
            # First all the blame, or a doubt whose cause has just gone would fall on all other edits.
            blamed = [(self._blamed(paths, keys), reason) for (reason, paths), keys in doubts.items()]
            if not any(findings for findings, _ in blamed):
                return
            for findings, reason in blamed:
                self.withdraw(findings, reason)
            self._needs = {path: needs for path, needs in self._needs.items() if needs.isdisjoint(_files_of(doubts))}

    def withdraw(self, findings: Sequence[Finding], reason: str) -> None:
        for path in {finding.path for finding in findings}:
            offered = [finding for finding in self._sources[os.path.realpath(path)].findings if finding.edits]
            groups = {id(one.edits): one.edits for one in findings if one.path == path and one.edits}
            named = set(map(id, findings))
            for one in offered:
                if id(one) in named or (id(one.edits) in groups and not isinstance(one.edits, Moves)):
                    one.edits = ()
            for edits in groups.values():
                if isinstance(edits, Moves):
                    edits.plan_again()
            self.withdrawn |= {(path, one.subject): reason for one in offered if not one.edits}

    def _blamed(self, paths: frozenset[str], keys: set[str]) -> list[Finding]:
        offered = [one for path in paths & self._sources.keys() for one in self._sources[path].findings if one.edits]
        names = keys | {name.key for key in keys for name in spellings(key)}
        named = [one for one in offered if not names.isdisjoint(lineage(one.subject))]
        if any(one.subject.startswith(CORRECTION_KEYS) for one in named):
            named += [one for one in offered if one.subject.startswith(CORRECTION_KEYS)]
        return named or offered

    def _doubts(self, path: Path) -> Iterator[_Doubt]:
        real, kind = os.path.realpath(path), self._kinds.get(path)
        self._needs[path] = {real}
        try:
            old, new = self._old.data_of(path), self._new.data_of(path)
            if kind == "shell":
                yield from self._script(path, decode(old), decode(new))
            elif kind == "yaml":
                yield from self._yaml(path, *(parse_documents(data, "it") or [{}] for data in (old, new)))
            elif kind == "python" and all(
                f.rule.startswith("missing-") for f in self._sources[real].findings if f.edits
            ):
                parse(rewritten(self._sources[real]))
            elif kind:
                yield _Doubt("only scripts, YAML and imports are rewritten", frozenset([real]))
            if path in self._primaries and real not in self._started:
                yield from self._primary(path, path, [])
        except (UnreadableError, SyntaxError, ValueError, RecursionError):
            yield _Doubt("the result could not be read back", frozenset(self._needs[path]))

    def _yaml(self, path: Path, old: object, new: object) -> Iterator[_Doubt]:
        real = os.path.realpath(path)
        offered = self._sources[real].findings if real in self._sources else ()
        roots = {one.edits.root: one.edits for one in offered if isinstance(one.edits, Moves)}

        def compare(old: object, new: object, key: str) -> Iterator[_Doubt]:
            if key == "hydra.searchpath":
                return
            if isinstance(old, dict) and isinstance(new, dict):
                if (moves := roots.get(key)) and old != new:
                    trees = (nest({moves.prefix[:-1]: tree}) if moves.prefix else tree for tree in (old, new))
                    before, after = (Job(flatten(tree) | {"hydra.searchpath": 0}, moves.schema) for tree in trees)
                    if keys := differences(before, after):
                        yield _Doubt(_OTHER_MEANING, frozenset([real]), frozenset(keys))
                    return
                if list(old) == list(new):
                    old, new = map(_with_whole_command, (old, new))
                    for name in old:
                        yield from compare(old[name], new[name], f"{key}.{name}".lstrip("."))
                    return
            elif isinstance(old, list) and isinstance(new, list):
                if _is_command(old) and _is_command(new):
                    yield from self._command(path, _words(old), _words(new), frozenset([real]))
                    return
                if len(old) == len(new):
                    for pair in zip(old, new, strict=True):
                        yield from compare(*pair, f"{key}.".lstrip("."))
                    return
            elif isinstance(old, str) and isinstance(new, str) and _STARTS_A_JOB.search(old):
                yield from self._script(path, old, new)
                return
            if repr(old) != repr(new):
                yield _Doubt("another value of the file would change", frozenset([real]))

        return compare(old, new, "")

    def _script(self, path: Path, old: str, new: str) -> Iterator[_Doubt]:
        opened = {os.path.realpath(path)}

        def is_read_outside(name: str) -> bool:
            prefix = rf"""\b{name}=(?:"[^"]*"|'[^']*'|[^\s"'(;]*) +[^\s#;&|]"""
            is_exported = re.search(rf"(?:export|-\w*x)\s[^\n;]*\b{name}\b|set -\w*a|{prefix}", old)
            return bool(is_exported and (self._readers().get(name, set()) - {path} or name in _FROM_ENV.findall(old)))

        def read(text: str, version: _Version) -> shell_words.Reading:
            def open_script(name: str) -> str | None:
                file = version.locate(name, path.parent)
                with suppress(UnreadableError):
                    if file and file != path:
                        opened.add(os.path.realpath(file))
                        return decode(version.data_of(file))
                return None

            return shell_words.read(Text([Piece(text, 0, True)]), open_script, cache(is_read_outside))

        before = read(old, self._old)
        is_edited = old != new or any(name in self._sources for name in opened - {os.path.realpath(path)})
        after = read(new, self._new) if is_edited else before
        self._needs[path] |= opened
        scripts = frozenset(opened)
        if old != new and (before.doubts or after.doubts):
            yield _Doubt("the script could not be followed to its end", frozenset([os.path.realpath(path)]))
        is_in_step = len(before.trace) == len(after.trace)
        pairs = {
            (_texts(one), _texts(other)): (one, other) for one, other in zip(before.trace, after.trace, strict=False)
        }
        for one, other in pairs.values():
            doubts = list(self._command(path, one, other, scripts))
            yield from doubts
            if doubts and not is_in_step:
                return
        # Words that differ in nothing but their quotes or their place are not in the trace twice.
        if not is_in_step or (old != new and all(one == other for one, other in pairs)):
            yield _Doubt(_OTHER_USE, scripts)

    def _command(self, path: Path, old: list[Word], new: list[Word], scripts: frozenset[str]) -> Iterator[_Doubt]:
        is_same = _texts(old) == _texts(new)
        gone = " ".join(set(_texts(old)) - set(_texts(new)))
        other_use = _Doubt(_OTHER_USE, scripts, frozenset(re.findall(r"\w+(?:\.\w+)+", gone)))
        starts = [start for start in map(jobs.find_start, (old, new)) if start]
        for release in self._releases if len(starts) == 2 else ():
            arguments = [_texts(start.arguments) for start in starts]
            try:
                before = self._old.compose(starts[0].program, arguments[0], path.parent, release)
            except ConfigError:
                continue
            after = self._new.compose(starts[1].program, arguments[1], path.parent, release)
            overrides = [
                [w for w in texts if jobs.OVERRIDE.match(w) and w not in before.choices] for texts in arguments
            ]
            rest = [
                [*_texts(words)[: len(words) - len(texts)], *(text for text in texts if text not in given)]
                for words, texts, given in zip((old, new), arguments, map(set, overrides), strict=True)
            ]
            # Hydra can name a folder after the overrides.
            own = [part.file.values for part in before.composition.parts if isinstance(part.file.place, Path)]
            if not is_same and (rest[0] != rest[1] or re.search(r"override_dirname|hydra:overrides", str([old, own]))):
                yield other_use
            else:
                self._started |= _own_files(before.composition)
                edited = frozenset() if is_same else scripts
                yield from self._job(path, (before.composition, after.composition), overrides, release, edited)
            return
        if not is_same:
            yield other_use
        elif starts and (name := shell_words.option(_texts(old), "--config-name", "-cn")):
            # Its config was not found, so it may be any of that name.
            given = [text for text in _texts(starts[0].arguments) if jobs.OVERRIDE.match(text)]
            for primary in self._primaries:
                if primary.stem == name.removesuffix(".yaml") or not is_known(name):
                    yield from self._primary(path, primary, given)

    def _primary(self, path: Path, primary: Path, overrides: list[str]) -> Iterator[_Doubt]:
        for release in self._releases:
            try:
                before = self._old.placements.compose(primary, release)
            except ConfigError:
                continue
            yield from self._job(
                path, (before, self._new.placements.compose(primary, release)), [overrides] * 2, release
            )
            return

    def _job(
        self,
        path: Path,
        compositions: tuple[Composition, Composition],
        overrides: list[list[str]],
        release: str,
        scripts: frozenset[str] = frozenset(),
    ) -> Iterator[_Doubt]:
        own = _own_files(compositions[0])
        self._needs[path] |= own
        if scripts or not own.isdisjoint(self._sources):
            old, new = (Job.of(*pair, release) for pair in zip(compositions, overrides, strict=True))
            if keys := differences(old, new):
                yield _Doubt(_OTHER_MEANING, scripts | own, frozenset(keys))


def _own_files(composition: Composition) -> set[str]:
    return {os.path.realpath(part.file.place) for part in composition.parts if isinstance(part.file.place, Path)}


def _files_of(doubts: Iterable[tuple[str, frozenset[str]]]) -> set[str]:
    return {file for _, paths in doubts for file in paths}


def _top_of(path: Path) -> Path:
    """The repository that has ``path``, or else the folder that it is or is in."""
    top = next((folder for folder in (path, *path.parents) if os.path.exists(folder / ".git")), None)
    return top or (path if os.path.isdir(path) else path.parent)


def _with_whole_command(section: dict[object, object]) -> dict[object, object]:
    """Kubernetes gives a command in two lists."""
    match section:
        case {"command": list(command), "args": list(arguments)}:
            return section | {"command": command + arguments, "args": None}
    return section


def _is_command(items: list[object]) -> bool:
    is_flat = not any(isinstance(item, list | dict) for item in items)
    return is_flat and (start := jobs.find_start(_words(items))) is not None and bool(start.program.name)


def _words(items: Iterable[object]) -> list[Word]:
    return [Word.of([Piece(str(item), 0)]) for item in items]


def _texts(words: Iterable[Word]) -> tuple[str, ...]:
    return tuple(word.text for word in words)
