"""The last lines of `verl-compat check --from`: what `verl-compat run --from` would do with the project."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from verl_compat.aliases.contracts import LEGACY_MODULES
from verl_compat.aliases.source import CARRIED
from verl_compat.catalog import KNOWN_RELEASES, span
from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.stored import api
from verl_compat.check.findings import Finding
from verl_compat.running import program_files, verdict


def lines(findings: Iterable[Finding], source: str, releases: Iterable[str]) -> Iterator[str]:
    """For the newest of `releases`. It looks at each Python file that has a finding, and at what those import."""
    target = max(releases, key=KNOWN_RELEASES.index, default=None)
    files = program_files.reachable({Path(one.path) for one in findings if one.path.suffix == ".py"})
    if target is None or not files.trees:
        return
    found = verdict.judge(files, source, target, has_own_config=False, like=False)
    command = f"`verl-compat run --from {source}`"
    if source not in read_ranges(CARRIED) or api(target).find(LEGACY_MODULES[0]):
        yield f"On {target}, {command} gives only import paths and overrides."
        yield f"It carries trainers from {span(read_ranges(CARRIED))} to 0.8.0 and later."
    elif not found.needs_contracts:
        yield f"On {target}, {command} gives this project import paths and overrides, and no older trainer."
    elif found.obstacles:
        yield f"On {target}, {command} absorbs the findings in Python, except these. Fix them first:"
        yield from (f"  {obstacle}" for obstacle in found.obstacles)
    else:
        yield f"On {target}, {command} absorbs every finding in Python. It checks the config as the job starts."
