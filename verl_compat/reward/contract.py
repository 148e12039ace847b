"""One contract for a reward function, whichever release's reward manager calls it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol

from verl_compat._background import finish
from verl_compat.cluster import shipping
from verl_compat.errors import AlgorithmError
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from torch import Tensor

    from verl_compat.installed.protocols import Batch, Original


#: verl's managers that call the function for one response at a time, by keyword.
MANAGERS = ("naive", "dapo", "gdpo", "rate_limited")
#: verl passes these for a reward model, and 0.6.1 passes them always.
MODEL_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")
Score = float | dict[str, Any]

_validating = ContextVar("validating", default=False)


class Manager(Protocol):
    """A reward manager of any release."""

    compute_score: Original


def name_of(function: Callable[..., object]) -> str:
    inner = _users_function(function)
    return getattr(inner, "__qualname__", type(inner).__qualname__)


def takes(function: Callable[..., object], name: str) -> bool:
    parameters = inspect.signature(_users_function(function)).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def checked(result: Any, function: str, row: str) -> Score:
    """A float, or a dict with a float under `score`."""
    is_dict = isinstance(result, Mapping)
    score = _number(result.get("score") if is_dict else result)
    if not isinstance(score, float) or not math.isfinite(score):
        raise AlgorithmError(
            f"{function} returned {result!r:.200} for {row}. It must return a finite number, or a dict with one "
            "under 'score'."
        )
    # verl's loggers and dumps cannot write the NumPy integers that it makes of ints.
    return {name: _number(value) for name, value in result.items()} if is_dict else score


def row_name(batch: Batch, row: int) -> str:
    columns = batch.non_tensor_batch
    return _row(*(columns[name][row] if name in columns else None for name in ("data_source", "extra_info")))


def require_finite(scores: Tensor, batch: Callable[[], Batch]) -> None:
    """For scores from any source. `batch` is called only to name a row."""
    if not (finite := scores.isfinite().all(-1)).all():
        row = int(finite.int().argmin())
        raise AlgorithmError(f"The score of {row_name(batch(), row)} is {float(scores[row].sum())}. It must be finite.")


def require_finite_batch(batch: Batch) -> None:
    """For a trainer's batch, whichever manager has scored it."""
    for key in ("token_level_scores", "token_level_rewards"):
        if key in batch.batch:
            require_finite(batch.batch[key], lambda: batch)


@patch("verl.trainer.ppo.ray_trainer:compute_advantage", when=traits.RAY_TRAINER)
def check_before_advantages(estimate: Original, data: Batch, *args: object, **options: object) -> Batch:
    """verl trains on a NaN score, which makes NaN of every weight."""
    require_finite_batch(data)
    return estimate(data, *args, **options)


def put_scores(batch: Batch, results: list[Score]) -> None:
    """As verl's agent loops leave them: on each response's last token, with a column for each entry of a dict."""
    import numpy as np
    import torch

    width = batch.batch["responses"].shape[1]
    last = (batch.batch["attention_mask"][:, -width:].sum(-1) - 1).clamp(min=0)
    scores = torch.tensor([result["score"] if isinstance(result, dict) else result for result in results])
    batch.batch["rm_scores"] = torch.zeros(len(batch), width).scatter(1, last[:, None], scores[:, None])
    extras = [result if isinstance(result, dict) else {"acc": result} for result in results]
    names = dict.fromkeys(name for extra in extras for name in extra)
    earlier = batch.meta_info.get("reward_extra_keys", [])
    for name in {"acc", "score"}.intersection(earlier):
        del batch.non_tensor_batch[name]
    batch.non_tensor_batch.update({name: np.array([extra.get(name) for extra in extras]) for name in names})
    batch.meta_info["reward_extra_keys"] = [*(n for n in earlier if n not in ("acc", "score", *names)), *names]


def score(agent_loop_workers: Iterable[ActorHandle], config: DictConfig) -> None:
    """In the reward workers of these agent loops, a reward that is no finite number is refused, with its row."""
    shipping.run_in(workers := list(agent_loop_workers), _tell_of_validation)
    if choices.reward_manager_name(config) in MANAGERS:
        shipping.run_in(reward_workers(workers), _hold_worker)


def reward_workers(agent_loop_workers: Iterable[ActorHandle]) -> set[ActorHandle]:
    return {scorer for found in shipping.run_in(agent_loop_workers, _scorers_of) for scorer in found}


def hold_manager(manager: Manager) -> None:
    """With `launch_reward_fn_async`, verl pickles the manager."""
    function = manager.compute_score
    unwanted = [name for name in (*MODEL_ARGUMENTS, "extra_info") if not takes(function, name)]
    check = _check_async_score if getattr(manager, "is_async_reward_score", False) else _check_score
    manager.compute_score = check.around(function, _label(function), unwanted)


def hold_batch_manager(manager: Manager) -> None:
    """For verl's `batch` manager, whose function scores all responses in one call."""
    manager.compute_score = _check_scores.around(manager.compute_score, _label(manager.compute_score))


@patch("verl.utils.reward_score:default_compute_score")
def _check_score(label: str, unwanted: list[str], function: Original, /, **arguments: object) -> Score:
    """Each release passes a reward function other arguments, and none checks its result.

    This goes around the function that a reward manager has, be it verl's or the user's.
    """
    with _scoring(label, arguments) as row:
        result = function(**{name: value for name, value in arguments.items() if name not in unwanted})
        return checked(finish(result) if inspect.isawaitable(result) else result, label, row)


@patch("verl.utils.reward_score:default_compute_score")
async def _check_async_score(label: str, unwanted: list[str], function: Original, /, **arguments: object) -> Score:
    """An `async` reward function needs the same arguments and the same check as a plain one."""
    with _scoring(label, arguments) as row:
        result = await function(**{name: value for name, value in arguments.items() if name not in unwanted})
        return checked(result, label, row)


@patch("verl.utils.reward_score:default_compute_score")
def _check_scores(label: str, function: Original, /, **arguments: Iterable[object]) -> list[Score]:
    """The `batch` reward manager does not check the scores that its function returns."""
    rows = map(_row, arguments["data_sources"], arguments["extra_infos"])
    return [checked(result, label, row) for result, row in zip(function(**arguments), rows, strict=True)]


@contextmanager
def _scoring(label: str, arguments: Mapping[str, object]) -> Iterator[str]:
    """Yields the name of the row."""
    row = _row(arguments["data_source"], arguments["extra_info"])
    try:
        yield row
    except SystemExit as error:
        raise AlgorithmError(f"{label} called sys.exit({error.code!r}) for {row}.") from error


def _hold_worker(worker: Any) -> None:
    manager = getattr(worker, "reward_loop", None) or worker.reward_manager
    hold_manager(manager)
    if hasattr(manager, "run_single"):
        _pass_loop_fields.on(manager)
    else:
        _pass_loop_fields.on(worker, name="reward_wrapper")


@patch("verl.experimental.reward_loop.reward_manager.base:RewardManagerBase.run_single")
def _pass_loop_fields(run: Original, data: Batch, *args: object) -> object:
    """Only some reward managers pass on an agent loop's extra fields and its number of turns.

    On 0.6.0 the method is the reward worker's `reward_wrapper`.
    """
    return run(_with_loop_fields(data), *args)


def _tell_of_validation(agent_loop_worker: object) -> None:
    _note_validation.on(agent_loop_worker)
    _mark_validation.apply()


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop")
async def _note_validation(run: Original, /, *args: Any, **row: Any) -> object:
    """Only this method knows whether a row is for validation, and it does not tell the reward manager."""
    token = _validating.set(bool((args[1] if len(args) > 1 else row["trajectory"])["validate"]))
    try:
        return await run(*args, **row)
    finally:
        _validating.reset(token)


@patch("verl.protocol:DataProto.__post_init__")
def _mark_validation(check: Any) -> None:
    """Agent loops give a reward manager no `meta_info["validate"]`, so it would score validation as training."""
    check()
    if _validating.get():
        check.__self__.meta_info["validate"] = True


def _scorers_of(agent_loop_worker: object) -> list[ActorHandle]:
    # Each agent loop worker starts its own up to 0.7.0, and is given the reward loop's from 0.7.1.
    names = vars(agent_loop_worker)
    own = [names.get("reward_manager_worker"), names.get("reward_loop_worker")]
    return [scorer for scorer in (*own, *(names.get("reward_loop_worker_handles") or ())) if scorer is not None]


def _with_loop_fields(data: Batch) -> Batch:
    """Puts the agent loop's extra fields and its number of turns in `extra_info`, as only some managers do."""
    import numpy as np

    columns = data.non_tensor_batch
    if "__num_turns__" not in columns:
        return data
    if "tool_extra_fields" in columns:
        fields = columns["tool_extra_fields"][-1]
    else:
        # 0.6.0 adds a column for each, after this one.
        names = list(columns)
        fields = {name: columns[name].tolist()[-1] for name in names[names.index("__num_turns__") + 1 :]}
    given = columns["extra_info"][-1] if "extra_info" in columns else None
    info = {**(given or {}), **fields, "num_turns": int(columns["__num_turns__"][-1])}
    columns["extra_info"] = np.array([info] * len(data), dtype=object)
    return data


def _users_function(function: Callable[..., object]) -> Callable[..., object]:
    """verl wraps it, to add the config's `reward_kwargs`."""
    if isinstance(function, partial) and getattr(function.func, "__name__", "").startswith("_call_with_kwargs"):
        function = function.args[0]
    return inspect.unwrap(function)


def _label(function: Callable[..., object]) -> str:
    return f"The reward function ({name_of(function)})"


def _row(data_source: object, extra_info: object) -> str:
    index = extra_info.get("index") if isinstance(extra_info, Mapping) else None
    return f"a row of {data_source}" if index is None else f"row {index} (extra_info.index) of {data_source}"


def _number(value: Any) -> object:
    """A float for any kind of single number that a float can hold. Anything else stays as it is."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(plain) if isinstance(plain, Real) and (not isinstance(plain, int) or abs(plain) < 2**53) else value
