"""`evaluate`: samples and scores responses on a `Rollout`, with no trainer."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import refuse_shared_gpus
from verl_compat.agent_loop import prompts, tool_loop
from verl_compat.checkpoints import base_models
from verl_compat.cluster import pools, shipping, shutdown
from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.exporting import export
from verl_compat.installed import choices
from verl_compat.installed.detection import detect
from verl_compat.job_config import engines, settling
from verl_compat.reward import checks, contract, function
from verl_compat.rollout import Rollout
from verl_compat.rollout.threads import in_new_thread
from verl_compat.trainer import data
from verl_compat.trainer.curves import plain

if TYPE_CHECKING:
    from verl.utils.dataset.rl_dataset import RLHFDataset

    from verl_compat.installed.protocols import Batch

Row = dict[str, Any]
_MODEL = "actor_rollout_ref.model"
#: A part waits for its longest response. With this many times what the servers take at once, they still never idle.
_SURPLUS = 4
#: The least number of parts, for the progress bar.
_PARTS = 8


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    #: One for each response, in the dataset's order. `pandas.DataFrame(rows)` makes a table of them.
    rows: list[Row] = field(repr=False)
    #: Of all scores.
    mean: float
    #: The number of responses to each prompt.
    n: int

    def pass_at(self, k: int, threshold: float = 1.0) -> float:
        """The chance that at least one of `k` responses to a prompt scores `threshold` or more, without bias."""
        if not 1 <= k <= self.n:
            raise ValueError(f"pass@{k} needs k from 1 to n, and evaluate was called with n={self.n}.")
        wrong = Counter(dict.fromkeys((row["index"] for row in self.rows), 0))
        wrong.update(row["index"] for row in self.rows if row["score"] < threshold)
        return fmean(1 - math.comb(count, k) / math.comb(self.n, k) for count in wrong.values())


def evaluate(
    config: DictConfig,
    dataset: object,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    reward: Callable[..., object] | None = None,
    n: int = 1,
    tools: Sequence[Callable[..., object]] = (),
) -> Evaluation:
    """Sample `n` responses to each row of `dataset`, and score them. `config` is left as it is.

    `config`, `reward` and `tools` are those of `run`, and `dataset` is like its `val_dataset`. Only inference servers
    start. They load the config's model, or `checkpoint`: a `global_step_N` folder, or a folder that `export` wrote.

    If `actor_rollout_ref.rollout.val_kwargs` samples, it sets the temperature, `top_p` and `top_k`. By default it
    does not. One response is then the likeliest, and several are sampled as in training.

    The result has `mean`, `pass_at(k)` and `rows`. Each row has `index` (its number in `dataset`), `prompt`,
    `response`, `score`, `data_source`, `ground_truth`, `response_tokens`, the entries of the reward's dict, and with
    `tools` the counts of calls.
    """
    detect()
    if type(n) is not int or n < 1:
        raise ConfigError(f"n is {n!r}. Give the number of responses to each prompt, from 1 up.")
    if reward is not None and not callable(reward):
        raise TypeError(f"reward must be callable, not {reward!r}.")
    refuse_shared_gpus()
    config = _for_sampling(tool_loop.choose(config, tools), n, has_checkpoint=checkpoint is not None)
    checks.check_function_beside_model(config, given=reward)
    rows = data.Rows("dataset", dataset, config, needs_answers=True)

    from ray.exceptions import RayTaskError

    with ExitStack() as stack:
        stack.enter_context(shutdown.exiting_on_sigterm())
        if checkpoint is not None:
            choices.put(config, f"{_MODEL}.path", str(_as_model(Path(checkpoint).expanduser().absolute(), stack)))
        config = settling.checked_copy(config)
        base_models.make_readable(config, here=True)
        source = data.as_verl(rows, config.data, *choices.tokenizer_and_processor(config))
        prompts.check_dataset(source, config)
        if reward is not None:
            pickled = shipping.pickled(reward)
            pools.connect(config)
            shipping.write(key := stack.enter_context(shipping.slot()), pickled)
            function.point_config_at(config, key)
        rollout = stack.enter_context(Rollout.create(config, tools=tools))
        try:
            return score(rollout, source, n)
        except RayTaskError as error:
            if isinstance(error.cause, VerlCompatError):
                raise error.cause from None
            raise


def score(rollout: Rollout, source: RLHFDataset, n: int) -> Evaluation:
    """In parts that overlap. One batch would show no progress, and hold every response padded to the limit."""
    from tqdm.auto import tqdm

    section, loops = rollout.config.actor_rollout_ref.rollout, len(rollout.native.agent_loop_workers)
    total, at_once = len(source) * n, section.max_num_seqs * len(rollout.addresses)
    # verl splits a batch evenly between its agent loop workers.
    size = math.ceil(min(total, at_once) / _PARTS / loops) * loops
    most_parts = math.ceil(_SURPLUS * at_once / size)
    running: dict[Future[Batch], range] = {}
    results: dict[int, Row] = {}

    def collect() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            part = running.pop(future)
            numbers = [source.dataframe.kept[place // n] for place in part]
            results.update(zip(part, _rows_of(future.result(), numbers, source), strict=True))
            progress.update(len(part))

    with tqdm(total=total, desc="Evaluating", unit=" responses") as progress:
        for start in range(0, total, size):
            part = range(start, min(start + size, total))
            batch = _prompts(source, [place // n for place in part])
            running[in_new_thread(partial(rollout.generate_sequences, batch))] = part
            if len(running) >= most_parts:
                collect()
        while running:
            collect()
    rows = [results[place] for place in range(total)]
    return Evaluation(rows, fmean(row["score"] for row in rows), n)


def _for_sampling(config: DictConfig, n: int, *, has_checkpoint: bool) -> DictConfig:
    """A copy, which says nothing about training."""
    if not OmegaConf.is_dict(config) or "actor_rollout_ref" not in config:
        raise ConfigError("evaluate takes the same config as run. Make one with verl_compat.config.build(...).config.")
    OmegaConf.set_readonly(config := deepcopy(config), False)
    if (adapter := OmegaConf.select(config, key := f"{_MODEL}.lora_adapter_path")) and not has_checkpoint:
        raise ConfigError(
            f"Inference servers do not load {key} ({adapter}), so the base model would be scored. "
            "Pass the checkpoint that has this adapter, or a model that it is merged into."
        )
    for name, value in {"lora_adapter_path": None, "lora_rank": 0, "lora.rank": 0}.items():
        if OmegaConf.select(config, f"{_MODEL}.{name}"):
            choices.put(config, f"{_MODEL}.{name}", value)
    config.critic.enable = False
    engines.use_servers(config)
    rollout = config.actor_rollout_ref.rollout
    sampling = rollout.val_kwargs
    if n > 1 and not (sampling.do_sample and sampling.temperature):
        if not rollout.temperature or rollout.top_k == 1:
            raise ConfigError(
                f"All n={n} responses would be the same. Set do_sample=true and a temperature above 0, under "
                f"{engines.ROLLOUT}.val_kwargs."
            )
        sampling.update(do_sample=True, temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)
    return config


def _as_model(checkpoint: Path, stack: ExitStack) -> Path:
    if (checkpoint / "config.json").is_file():
        return checkpoint
    # There the servers' nodes are likeliest to see it, and the disk has room for a model.
    beside = checkpoint.parent if os.access(checkpoint.parent, os.W_OK) else None
    return export(checkpoint, Path(stack.enter_context(TemporaryDirectory(prefix=".evaluate_", dir=beside)), "model"))


def _prompts(source: RLHFDataset, places: list[int]) -> Batch:
    """As verl's validation gives them to the agent loops."""
    from verl import DataProto
    from verl.utils.dataset.rl_dataset import collate_fn

    distinct = range(places[0], places[-1] + 1)
    columns = DataProto.from_single_dict(collate_fn([source[place] for place in distinct])).non_tensor_batch
    columns["uid"] = collate_fn([{"uid": str(place)} for place in distinct])["uid"]
    repeats = [place - places[0] for place in places]
    return DataProto(
        non_tensor_batch={name: each[repeats] for name, each in columns.items()}, meta_info={"validate": True}
    )


def _rows_of(batch: Batch, numbers: list[int], source: RLHFDataset) -> Iterator[Row]:
    tensors, columns = batch.batch, batch.non_tensor_batch
    contract.require_finite(tensors["rm_scores"], lambda: batch)
    names = [name for name in (*batch.meta_info.get("reward_extra_keys", ()), *tool_loop.COUNTS) if name in columns]
    scores, width = tensors["rm_scores"].sum(-1).float().numpy(), tensors["prompts"].shape[1]
    tokens, is_token = tensors["input_ids"].numpy(), tensors["attention_mask"].bool().numpy()
    for row, number in enumerate(numbers):
        prompt, response = (
            tokens[row, part][is_token[row, part]].tolist() for part in (slice(width), slice(width, None))
        )
        own = {
            "index": number,
            "prompt": source.tokenizer.decode(prompt, skip_special_tokens=True),
            "response": source.tokenizer.decode(response, skip_special_tokens=True),
            # Through text, or float32 would turn 0.7 into 0.699999988.
            "score": float(str(scores[row])),
            "data_source": columns["data_source"][row],
            "ground_truth": columns["reward_model"][row]["ground_truth"],
            "response_tokens": len(response),
        }
        yield plain(own | {name: columns[name][row] for name in names if name not in own})
