"""The releases that the catalog knows, the one way to write a range of them, and their known-good pins."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path

from verl_compat.errors import ConfigError

DATA = Path(__file__).with_name("data")

_STACKS = dict(line.partition(" ")[::2] for line in (DATA / "releases.txt").read_text("utf-8").splitlines())

#: Oldest first, with the releases that one can only migrate from.
KNOWN_RELEASES = tuple(_STACKS)
#: The releases that programs run on.
RELEASES = tuple(release for release, stack in _STACKS.items() if stack)
#: Both kinds of worker are in 0.7.0 and 0.7.1, where `trainer.use_legacy_worker_impl` chooses.
LEGACY_WORKERS = "-0.7.1"
ENGINE_WORKERS = "0.7.0-"
#: The reward's keys are under `reward`. The old ones remain as nulls that nothing reads.
REWARD_SECTION = "0.7.1-"


def parse_release(text: object) -> str:
    """The catalogued release that ``text`` names: ``0.7.1``, ``v0.7.1``, or ``0.8`` for 0.8.0."""
    wanted = str(text).strip().removeprefix("v")
    for release in (wanted, f"{wanted}.0"):
        if release in _STACKS:
            return release
    raise ConfigError(f"{str(text)!r} is not a known verl release. Choose from {', '.join(KNOWN_RELEASES)}.")


def in_order(releases: Iterable[str]) -> list[str]:
    """Oldest first."""
    return sorted(set(releases), key=KNOWN_RELEASES.index)


def previous(release: str) -> str:
    """The release just before ``release``, which must not be the oldest."""
    return KNOWN_RELEASES[KNOWN_RELEASES.index(release) - 1]


def runs(releases: Iterable[str], order: Iterable[str] = KNOWN_RELEASES) -> list[list[str]]:
    """``releases``, grouped into stretches with no release missing."""
    chosen = set(releases)
    return [list(run) for inside, run in groupby(order, chosen.__contains__) if inside]


def write_ranges(releases: Iterable[str], order: Sequence[str]) -> str:
    """Releases as ranges, ``0.6.0-0.7.0,0.9.0-``. A range that reaches the newest release is left open."""
    return ",".join(f"{run[0]}-{'' if run[-1] == order[-1] else run[-1]}" for run in runs(releases, order))


@cache
def read_ranges(ranges: str) -> frozenset[str]:
    """The releases in ``0.6.0-0.7.0,0.9.0-``. Either end may be left open, and ``0.7.0`` is that release alone."""
    place, found = KNOWN_RELEASES.index, set[str]()
    for part in ranges.split(","):
        first, last = part.split("-") if "-" in part else (part, part)
        found.update(KNOWN_RELEASES[place(first) if first else 0 : place(last) + 1 if last else None])
    return frozenset(found)


def span(releases: Iterable[str]) -> str:
    """Releases in words: ``0.6.0 to 0.7.0, 0.9.1``."""
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs(releases))


def pins_file(release: str) -> Path:
    """The requirements file that makes ``release`` work."""
    if not _STACKS[parse_release(release)]:
        raise ConfigError(f"verl {release} is a release to migrate from. Programs run on {span(RELEASES)}.")
    return DATA / "pins" / f"{_STACKS[parse_release(release)]}.txt"


def engine_pins_file(release: str) -> Path:
    """What vLLM and Megatron add to those pins. A file serves from the release that it is named after."""
    pins_file(release)
    earlier = reversed(in_order(read_ranges(f"-{parse_release(release)}")))
    return next(file for name in earlier if (file := DATA / "pins" / "engines" / f"{name}.txt").exists())
