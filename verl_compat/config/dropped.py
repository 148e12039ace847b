"""Which changes reach the caller, and which of them are dropped settings.

A translation judges each setting for plain verl and by itself, as the checker needs. A job may well not miss it.
"""

from __future__ import annotations

import os
from dataclasses import replace

from verl_compat.catalog import RELEASES
from verl_compat.catalog.maths import INSTALLED, SOURCE_KEY, SOURCE_VARIABLE
from verl_compat.config.report import Change
from verl_compat.config.state import TranslationState
from verl_compat.config.switches import is_switched_off
from verl_compat.config.verdicts import BY_MATHS, BY_OUR_JOBS, LIKE, MAX_MODEL_LEN, ROLLOUT, SAME_RESULTS


def changes_for_job(state: TranslationState) -> list[Change]:
    """For all the settings of a job that verl_compat starts."""
    return _sift(state, is_ours=True, is_whole_job=True)


def changes_for_settings(state: TranslationState) -> list[Change]:
    """For settings that may go to plain verl, unless they or `verl-compat run` say that the job is ours."""
    is_ours = any((state.values.get(LIKE), state.values.get(SOURCE_KEY), os.environ.get(SOURCE_VARIABLE)))
    changes = _sift(state, is_ours=is_ours, is_whole_job=False)
    source, target = state.source.release if state.source else None, state.target.release
    # The releases before the first that runs have its maths.
    if source and not is_ours and (source if source in RELEASES else RELEASES[0]) != target:
        text = f"verl {target} by itself computes other numbers than {source} from the same samples. To keep those "
        text += f"of {source}, add +{SOURCE_KEY}={source} and start the job with verl_compat.run or `verl-compat run`."
        changes.append(Change(LIKE, "default", text))
    return changes


def _sift(state: TranslationState, *, is_ours: bool, is_whole_job: bool) -> list[Change]:
    has_our_maths = is_ours and state.value(LIKE) != INSTALLED
    carried_out = (*BY_OUR_JOBS * is_ours, *BY_MATHS * has_our_maths)
    return [
        replace(change, lost=False) if change.lost and _is_harmless(state, change, is_whole_job) else change
        for change in state.changes
        if (change.key, change.kind) not in carried_out
        and not is_switched_off(state, change.key, is_whole_job=is_whole_job)
    ]


def _is_harmless(state: TranslationState, change: Change, is_whole_job: bool) -> bool:
    key = change.key
    if change in state.meanings:
        if state.source is None and os.environ.get(SOURCE_VARIABLE) and key in state.explicit:
            return True  # `verl-compat run` has converted and judged the command line.
        return key == MAX_MODEL_LEN and _has_same_limit(state, is_whole_job)
    # A copy of a whole config holds defaults that nobody chose, such as rollout.mode=sync.
    is_replaced = key in state.values and key in state.given and state.values[key] != state.given[key]
    return key in SAME_RESULTS or (
        is_replaced and state.is_copy and key not in state.explicit and state.is_default(key)
    )


def _has_same_limit(state: TranslationState, is_whole_job: bool) -> bool:
    """Whether `max_model_len` is obeyed as it is written, or cuts no response short."""
    if state.source is None and state.target.meets("0.7.1-"):
        return True
    limit, *lengths = map(state.value, (MAX_MODEL_LEN, f"{ROLLOUT}.prompt_length", f"{ROLLOUT}.response_length"))
    is_known = is_whole_job or {"data.max_prompt_length", "data.max_response_length"} <= state.given.keys()
    return is_known and all(isinstance(number, int) for number in (limit, *lengths)) and limit >= sum(lengths)
