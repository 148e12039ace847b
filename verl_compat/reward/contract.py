"""One contract for a reward function, whichever release's reward manager calls it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from verl_compat._background import finish
from verl_compat.cluster import shipping
from verl_compat.errors import AlgorithmError
from verl_compat.installed import choices, traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig


#: verl's managers that call the function for one response at a time, by keyword.
MANAGERS = ("naive", "dapo", "gdpo", "rate_limited")
#: verl passes these for a reward model, and 0.6.1 passes them always.
MODEL_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")
Score = float | dict[str, Any]


def name_of(function: Callable[..., Any]) -> str:
    inner = _users_function(function)
    return getattr(inner, "__qualname__", type(inner).__qualname__)


def takes(function: Callable[..., Any], name: str) -> bool:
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


def row_name(batch: Any, row: int) -> str:
    columns = batch.non_tensor_batch
    return _row(*(columns[name][row] if name in columns else None for name in ("data_source", "extra_info")))


def require_finite(scores: Any, batch: Callable[[], Any]) -> None:
    """For scores from any source. `batch` is called only to name a row."""
    if not (finite := scores.isfinite().all(-1)).all():
        row = int(finite.int().argmin())
        raise AlgorithmError(f"The score of {row_name(batch(), row)} is {float(scores[row].sum())}. It must be finite.")


def require_finite_batch(batch: Any) -> None:
    """For a trainer's batch, whichever manager has scored it."""
    for key in ("token_level_scores", "token_level_rewards"):
        if key in batch.batch:
            require_finite(batch.batch[key], lambda: batch)


@patch("verl.trainer.ppo.ray_trainer:compute_advantage", when=traits.RAY_TRAINER)
def check_before_advantages(estimate: Callable[..., Any], data: Any, *args: Any, **options: Any) -> Any:
    """verl trains on a NaN score, which makes NaN of every weight."""
    require_finite_batch(data)
    return estimate(data, *args, **options)


def put_scores(batch: Any, results: list[Score]) -> None:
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


def hold_workers(agent_loop_workers: Iterable[Any], manager_name: str) -> None:
    """For the reward workers that score these agent loops' responses."""
    if manager_name in MANAGERS:
        scorers = {scorer for found in shipping.in_each(agent_loop_workers, _scorers_of) for scorer in found}
        shipping.in_each(scorers, hold_worker)


def hold_worker(worker: Any) -> None:
    manager = getattr(worker, "reward_loop", None) or worker.reward_manager
    hold_manager(manager)
    if hasattr(manager, "run_single"):
        run_single = manager.run_single
        manager.run_single = lambda data: run_single(_with_loop_fields(data))
    else:
        score = worker.reward_wrapper
        worker.reward_wrapper = lambda data, *args: score(_with_loop_fields(data), *args)


def hold_manager(manager: Any) -> None:
    function = manager.compute_score
    unwanted = [name for name in (*MODEL_ARGUMENTS, "extra_info") if not takes(function, name)]
    label = f"The reward function ({name_of(function)})"

    def call(arguments: dict[str, Any]) -> Any:
        return function(**{name: value for name, value in arguments.items() if name not in unwanted})

    def plain(**arguments: Any) -> Score:
        row = _row(arguments["data_source"], arguments["extra_info"])
        try:
            result = call(arguments)
            return checked(finish(result) if inspect.isawaitable(result) else result, label, row)
        except SystemExit as error:
            raise AlgorithmError(f"{label} called sys.exit({error.code!r}) for {row}.") from error

    async def awaited(**arguments: Any) -> Score:
        row = _row(arguments["data_source"], arguments["extra_info"])
        try:
            return checked(await call(arguments), label, row)
        except SystemExit as error:
            raise AlgorithmError(f"{label} called sys.exit({error.code!r}) for {row}.") from error

    manager.compute_score = awaited if getattr(manager, "is_async_reward_score", False) else plain


def hold_batch_manager(manager: Any) -> None:
    """For verl's `batch` manager, whose function scores all responses in one call."""
    function = manager.compute_score
    label = f"The reward function ({name_of(function)})"

    def score(**arguments: Any) -> list[Score]:
        rows = map(_row, arguments["data_sources"], arguments["extra_infos"])
        return [checked(result, label, row) for result, row in zip(function(**arguments), rows, strict=True)]

    manager.compute_score = score


def _scorers_of(agent_loop_worker: Any) -> list[Any]:
    # Each agent loop worker starts its own up to 0.7.0, and is given the reward loop's from 0.7.1.
    names = vars(agent_loop_worker)
    own = [names.get("reward_manager_worker"), names.get("reward_loop_worker")]
    return [scorer for scorer in (*own, *(names.get("reward_loop_worker_handles") or ())) if scorer is not None]


def _with_loop_fields(data: Any) -> Any:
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


def _users_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """verl wraps it, to add the config's `reward_kwargs`."""
    if isinstance(function, partial) and getattr(function.func, "__name__", "").startswith("_call_with_kwargs"):
        function = function.args[0]
    return inspect.unwrap(function)


def _row(data_source: Any, extra_info: Any) -> str:
    index = extra_info.get("index") if isinstance(extra_info, Mapping) else None
    return f"a row of {data_source}" if index is None else f"row {index} (extra_info.index) of {data_source}"


def _number(value: Any) -> Any:
    """A float for any kind of single number that a float can hold. Anything else stays as it is."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(plain) if isinstance(plain, Real) and (not isinstance(plain, int) or abs(plain) < 2**53) else value


def score(agent_loop_workers: Iterable[Any], config: DictConfig) -> None:
    """A reward that is no finite number is refused, with its row. `start_servers` does this for its own agent loops."""
    hold_workers(agent_loop_workers, choices.reward_manager_name(config))
