"""Whether a kept verl can work beside what is installed here. It imports none of those packages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import neighbours
from verl_compat.catalog.neighbours import CORE, Need
from verl_compat.catalog.releases import read_ranges, span
from verl_compat.config.decisions import ROLLOUT
from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import Installation, _installation
from verl_compat.installed.source import Source
from verl_compat.kept_verl.folder import KEEPABLE, installed_folder

#: The installed releases that can serve a kept verl's rollouts.
SERVING = "0.9.0-"
ENGINE, HYBRID = f"{ROLLOUT}.name", "actor_rollout_ref.hybrid_engine"
#: The other rollout settings go to the installed server, through the translation.
_IN_KEPT_VERL = tuple(f"{ROLLOUT}.{name}" for name in ("mode", "agent.", "multi_turn.", "skip_", "log_prob_"))


class Lack(NamedTuple):
    #: The module that is missing, or too old.
    module: str
    problem: str


def is_pair(kept: str, installed: str) -> bool:
    return kept in read_ranges(KEEPABLE) and installed in read_ranges(SERVING)


def can_serve(release: str, settings: Mapping[str, object], dropped_keys: Iterable[str] = ()) -> bool:
    """Whether a job that keeps `release` could have these settings, of which the translation drops `dropped_keys`."""
    stands_alone = str(settings.get(HYBRID)).lower() == "false" and Source(release).scores_in_trainer
    is_lost = any(key.startswith(f"{ROLLOUT}.") and not key.startswith(_IN_KEPT_VERL) for key in dropped_keys)
    return settings.get(ENGINE) not in ("sglang", "trtllm") and not stands_alone and not is_lost


def serving_verl(kept: Path | None = None) -> Installation:
    """The installed verl. Raises UnavailableError if it cannot serve a kept one."""
    wanted = f"A job that keeps its verl needs {span(read_ranges(SERVING))} installed, for the rollouts."
    try:
        verl = _installation(str(installed_folder(kept)))
    except UnavailableError as error:
        raise UnavailableError(f"{error} {wanted}", name="verl") from error
    if verl.release not in read_ranges(SERVING):
        raise UnavailableError(f"The installed verl is {verl.version}. {wanted}", name="verl")
    return verl


def lacks(release: str, needs: Iterable[Need] | None = None, *, uses_vllm: bool = True) -> Iterator[Lack]:
    """The packages that a kept verl is without. Its `needs` are those of `release`, unless they are given."""
    if uses_vllm and not find_spec("vllm"):
        yield Lack("vllm", "vLLM is not installed, and it serves a kept job's rollouts.")
    for need in neighbours.needs(release) if needs is None else needs:
        if need.part == CORE and need.name.isidentifier() and not find_spec(need.name):
            yield Lack(need.name, f"{need.name} is not installed, and the kept {need.module} imports it.")
