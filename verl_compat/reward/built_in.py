"""verl's own reward functions give the scores of the release that `verl_compat.like` chooses."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from verl_compat.catalog.releases import read_ranges
from verl_compat.cluster import shipping
from verl_compat.installed import choices
from verl_compat.installed.detection import detect
from verl_compat.installed.patching import patch
from verl_compat.reward import contract, sandbox

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import Original

#: Where `math_dapo` takes a boxed answer from a response that has no "Answer:" line. The stable maths do too.
_READS_BOXES = "0.9.1-"


def match_here(config: DictConfig) -> None:
    """For a trainer that scores in its own process."""
    if (reads_boxes := _wanted(config)) is not None:
        _verify.apply(reads_boxes)


def match_in_scorers(agent_loop_workers: Collection[ActorHandle], config: DictConfig) -> None:
    sandbox.use_in_agent_loops(agent_loop_workers, config)
    if (reads_boxes := _wanted(config)) is not None:
        shipping.run_in(contract.reward_workers(agent_loop_workers), _match_in_scorer, reads_boxes)


def _wanted(config: DictConfig) -> bool | None:
    """None if the installed release is right already."""
    releases, followed = read_ranges(_READS_BOXES), choices.followed_release(config)
    wanted = followed is None or followed in releases
    return None if wanted == (detect().release in releases) else wanted


def _match_in_scorer(_: object, reads_boxes: bool) -> None:
    _verify.apply(reads_boxes)


@patch("verl.utils.reward_score.math_dapo:verify")
def _verify(
    reads_boxes: bool,
    verify: Original,
    solution_str: str,
    answer: str,
    strict_box_verify: bool = False,
    pause_tokens_index: list[int] | None = None,
) -> tuple[bool, str | None]:
    """A right answer that is only in a box scores -1 up to 0.9.0, and +1 from 0.9.1."""
    from verl.utils.reward_score.math_dapo import is_correct_minerva

    in_line = is_correct_minerva(solution_str, answer)
    if not (strict_box_verify or (reads_boxes and in_line[1] == "[INVALID]")):
        return in_line
    in_box = verify(solution_str, answer, True, pause_tokens_index)
    return in_box if strict_box_verify or in_box[1] is not None else in_line
