"""Checks every file under some paths."""

from __future__ import annotations

import gc
import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name

from verl_compat.catalog import RELEASES
from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.source import decode
from verl_compat.check import files, pins
from verl_compat.check.findings import SEVERITIES, UNREADABLE, Finding, Releases, Source, UnreadableError
from verl_compat.check.project import File, FileTask, Project
from verl_compat.check.python import config_reads, transformers_calls, written_settings
from verl_compat.check.python.modules import modules_of
from verl_compat.check.settings import Settings, SettingsFinder

_READERS = {
    "python": "python.reader:check",
    "shell": "launch.shell_scripts:check",
    "yaml": "launch.yaml_files:check",
    "patch": "other_files:check_patch",
    "notebook": "other_files:check_notebook",
    "tasks": "other_files:check_task_file",
}
#: In a larger project, parsing files that cannot have findings only to report bad ones would double the time.
_PARSED_WHOLE = 2**18
# Each pattern begins with a literal, which `re` finds many times faster than a word boundary.
_PYTHON_USES_VERL = re.compile(
    rb"""verl(?:
        [\w.]*[\s\\]+(?:import|as)\b          # from verl.a import b
        | (?<=import\sverl) | (?<=[,\s]\sverl)\b(?![ ]\w) | (?<=,verl)
        | (?<=-m\sverl)\. | (?<=["']verl)[.:] | (?<=\(["']verl)  # a dotted path, or import_module("verl")
    )""",
    re.VERBOSE,
)
_OTHER_USES_VERL = re.compile(rb"verl\b|actor_rollout_ref|ppo_\w*trainer|custom_reward_function|fsdp_config")
_HAS_OVERRIDES = re.compile(rb"\.\w+[\"']?=|--config-")
_GENERATED = re.compile(rb"auto-?generated|automatically generated|@generated|do not (?:edit|modify)", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    #: With None, those that each project declares.
    releases: Releases | None = None
    select: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    #: For ``fix``: the release to write for, and what to assume of a project that declares nothing.
    target: str | None = None
    written_for: Releases = frozenset()
    #: The release in use. What is wrong there too is left out.
    since: str | None = None


@dataclass
class Survey:
    #: The files that have findings.
    sources: list[Source] = field(default_factory=list)
    unreadable: list[Finding] = field(default_factory=list)
    releases: set[str] = field(default_factory=set)
    declared: set[str] = field(default_factory=set)
    vendored: list[Path] = field(default_factory=list)
    file_count: int = 0
    since: str | None = None
    #: How many findings were left out, because they are not new since then.
    old_count: int = 0

    @property
    def findings(self) -> list[Finding]:
        found = [*self.unreadable, *(finding for source in self.sources for finding in source.findings)]
        return sorted(found, key=lambda one: (one.path, one.line, one.column, one.rule, sorted(one.fails_on)))


def survey(paths: Iterable[Path], request: Request) -> Survey:
    result, finder = Survey(since=request.since), SettingsFinder()
    named = dict.fromkeys(Path(os.path.abspath(path)) for path in paths)
    read: dict[Path, File] = {}
    for path in _own_files(named, finder, result):
        with _reporting(path, result):
            data = files.read_bytes(path)
            read[path] = File(files.kind_of(path, data), data, path)
    project = Project(list(read.values()))
    modules = modules_of(project)
    result.file_count = len(read)
    is_small = sum(len(file.data) for file in read.values()) <= _PARSED_WHOLE
    tasks = {path: _task(path, finder.of(path.parent), project, request, result) for path in read}
    checked: dict[Path, Source] = {}

    def check(path: Path) -> None:
        if tasks[path].releases:
            with _reporting(path, result):
                checked[path] = _check(read[path], tasks[path])

    with _seldom_collecting():
        wanted = {path for path, file in read.items() if path in named or _may_use_verl(file, project)}
        modules.read, modules.wanted = check, {path for path in wanted if read[path].kind == "python"}
        modules.read_all()
        wanted |= modules.wanted
        # Scripts first, since the YAML must keep the keys that they go on overriding.
        for path in sorted(read, key=lambda path: not _starts_jobs(read[path])):
            if path not in modules.wanted and (path in wanted or is_small):
                check(path)
    sources = [checked[path] for path in read if path in wanted and path in checked]
    sources += _check_pins([path for path in named if os.path.isdir(path)], finder, project, request, result)
    if request.since:
        result.old_count = sum(_drop_old(source, request.since) for source in sources)
    result.sources = [source for source in sources if source.findings]
    return result


def _check_pins(
    roots: list[Path], finder: SettingsFinder, project: Project, request: Request, result: Survey
) -> Iterator[Source]:
    """Those in the folders that were named, and in those whose settings hold for a file below them."""
    stating = (one.root for one in finder.found() if one.is_stated)
    for folder in sorted({*roots, *stating}) if roots else ():
        own, settings = finder.own(folder), finder.of(folder)
        for path, error in own.unreadable.items():
            if not settings.excludes(path) and path.suffix not in files.KINDS:
                result.unreadable.append(_unreadable(path, error))
        task = _task(folder, settings, project, request, result)
        pins.check(own.pins, task.releases, is_chosen=bool(request.releases or request.since or settings.has_range))
        for source in {pin.source.path: pin.source for pin in own.pins}.values():
            source.merge_findings()
            source.findings = [finding for finding in source.findings if task.wants(source, finding)]
            yield from [source] * (not settings.excludes(source.path))


def _drop_old(source: Source, since: str) -> int:
    old = {(one.line, one.column, one.rule, one.subject) for one in source.findings if since in one.fails_on}
    count = len(source.findings)
    source.findings = [one for one in source.findings if (one.line, one.column, one.rule, one.subject) not in old]
    return count - len(source.findings)


def _check(file: File, task: FileTask) -> Source:
    source = _source(file)
    resolve_name(f"verl_compat.check.{_READERS[file.kind]}")(source, task)
    source.findings = [finding for finding in source.findings if task.wants(source, finding)]
    if source.findings and _is_generated(file.path, file.data):
        for finding in source.findings:
            finding.edits = ()
    return source


def _own_files(named: Iterable[Path], finder: SettingsFinder, result: Survey) -> Iterator[Path]:
    """Each file once, however many links lead to it."""
    seen = set()
    for root in named:
        found = files.files_under(root, result.vendored) if os.path.isdir(root) else [root]
        real_root = os.path.realpath(root)
        for path in found:
            real = os.path.realpath(path) if os.path.islink(path) else real_root + str(path)[len(str(root)) :]
            if real not in seen and (path == root or not finder.of(path.parent).excludes(path)):
                seen.add(real)
                yield path


def _task(path: Path, settings: Settings, project: Project, request: Request, result: Survey) -> FileTask:
    releases = request.releases or settings.declared.intersection(RELEASES) or frozenset(RELEASES)
    if request.since and not request.releases:
        releases = frozenset(RELEASES) - read_ranges(f"-{request.since}")
    result.releases |= releases
    releases |= {request.since} if request.since else set()
    result.declared |= settings.declared
    loaded_on = settings.range_of(path)
    rules = (request.select or (settings.select or frozenset(SEVERITIES)) - settings.ignore) - request.ignore
    written_for = (settings.declared or request.written_for) & loaded_on
    return FileTask(project, releases & loaded_on, written_for, rules, settings.aliases, request.target)


def _may_use_verl(file: File, project: Project) -> bool:
    kind, data, path = file
    if kind == "python":
        uses_it = _PYTHON_USES_VERL.search(data) or written_settings.may_have(data)
        return bool(uses_it) or config_reads.may_break(data, project) or transformers_calls.may_break(data)
    is_launch = kind == "shell" and _HAS_OVERRIDES.search(data)
    return bool(is_launch or _OTHER_USES_VERL.search(data)) or _is_placed(path, kind, project)


def _starts_jobs(file: File) -> bool:
    return file.kind == "shell" or (file.kind == "yaml" and bool(_HAS_OVERRIDES.search(file.data)))


def _is_placed(path: Path, kind: str, project: Project) -> bool:
    """Whether Hydra puts the file into a config of verl's."""
    if kind != "yaml" or not project.has_hydra_configs:
        return False
    from verl_compat.check.launch.configs import placements_of  # here, since it loads the translator

    placements = placements_of(project).of.get(path, ())
    return any(found.composition.verl_files or found.composition.has_trainer for found in placements)


def _is_generated(path: Path, data: bytes) -> bool:
    top = re.match(rb"(?:\xef\xbb\xbf)?(?:\s*#[^\n]*)*", data[:2048])
    return path.name.startswith("_generated") or bool(top and _GENERATED.search(top[0]))


def _source(file: File) -> Source:
    try:
        # A Python file may declare its encoding. The others are UTF-8, and a BOM stays in their text.
        encoding = tokenize.detect_encoding(io.BytesIO(file.data).readline)[0] if file.kind == "python" else "utf-8"
        return Source(file.path, decode(file.data, encoding), encoding)
    except (SyntaxError, ValueError, LookupError) as error:
        raise UnreadableError(f"Python cannot decode it ({error}). Save it as UTF-8") from None


@contextmanager
def _reporting(path: Path, result: Survey) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        result.unreadable.append(_unreadable(path, error))


def _unreadable(path: Path, error: UnreadableError) -> Finding:
    problem = f"Cannot check this file: {error}"
    return Finding(path, error.line, error.column, UNREADABLE, path.name, frozenset(), problem)


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Syntax trees have no cycles, and the collector's searching them for some takes a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.freeze()  # or it would catch up on everything at once
        gc.set_threshold(*thresholds)
