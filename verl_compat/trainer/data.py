"""The datasets and the sampler that `run` was given, and how verl's trainers come to read them."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.agent_loop import prompts
from verl_compat.cluster import shipping
from verl_compat.errors import ConfigError
from verl_compat.installed import lookup
from verl_compat.installed.choices import Mode
from verl_compat.installed.patching import patch
from verl_compat.maths import choice, order

if TYPE_CHECKING:
    from torch.utils.data import Dataset

    from verl_compat.installed.protocols import Original


class Rows:
    """A dataset's rows, each with the same columns, and with its number under `extra_info.index`."""

    def __init__(self, name: str, dataset: Any, config: DictConfig, *, needs_answers: bool) -> None:
        is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, str | Mapping) or hasattr(dataset, "iloc"):
            raise TypeError(
                f"{name} must be a list of dicts, a Hugging Face Dataset, or a torch Dataset with a length, "
                f"not a {type(dataset).__name__}."
            )
        if len(dataset) == 0:
            raise ConfigError(f"{name} is empty.")
        self.name, self.dataset, self._prompt_key = name, dataset, config.data.prompt_key
        answers = {config.data.reward_fn_key: name, "data_source": name, "reward_model": {"ground_truth": None}}
        self._required = [self._prompt_key, *(answers if needs_answers else ())]
        self._defaults: dict[str, object] = dict(answers)
        # Any other dataset may make its rows slowly, so those are checked as they are read.
        for number in range(len(dataset) if isinstance(dataset, list | tuple) else 1):
            self._defaults = {**dict.fromkeys(self._checked(number)), **self._defaults}
        if not isinstance(dataset, list | tuple):
            for number, row in prompts.stored_rows(dataset, config):
                prompts.check_row(row[self._prompt_key], row.get("extra_info"), f"Row {number} of {name}")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> dict[str, Any]:
        row = {**self._defaults, **self._checked(number)}
        return {**row, "extra_info": {"index": number, **(row.get("extra_info") or {})}}

    def _checked(self, number: int) -> Mapping[str, Any]:
        row, where = self.dataset[number], f"Row {number} of {self.name}"
        if not isinstance(row, Mapping):
            raise ConfigError(f"{where} is a {type(row).__name__}. Each row must be a dict of columns.")
        if missing := [column for column in self._required if row.get(column) is None]:
            raise ConfigError(f"{where} has no column {' or '.join(map(repr, missing))}. It has {', '.join(row)}.")
        prompts.check_row(row[self._prompt_key], row.get("extra_info"), where)
        answer = row.get("reward_model", {"ground_truth": None})
        if not isinstance(answer, Mapping) or "ground_truth" not in answer:
            raise ConfigError(f"{where} has no 'ground_truth' in its column 'reward_model'.")
        return row


class Data:
    """Checks them, and takes them to the job's actor."""

    def __init__(
        self,
        config: DictConfig,
        mode: Mode,
        *,
        needs_answers: bool = True,
        train_dataset: object = None,
        val_dataset: object = None,
        sampler: object = None,
    ) -> None:
        # By what the config has in place of each split's files.
        rows = {
            str(config.data[f"{split}_files"]): Rows(f"{split}_dataset", dataset, config, needs_answers=needs_answers)
            for split, dataset in (("train", train_dataset), ("val", val_dataset))
            if dataset is not None
        }
        self._train_files = str(config.data.train_files)
        if train_dataset is not None and (size := len(rows[self._train_files])) < config.data.train_batch_size:
            raise ConfigError(
                f"train_dataset has {size} rows, fewer than data.train_batch_size ({config.data.train_batch_size})."
            )
        if sampler is not None:
            _check_sampler(sampler, config, mode)
        # Together, so that a sampler still refers to the dataset that it was given.
        self._pickled = shipping.pickled((rows, sampler), train_dataset, val_dataset, sampler)
        self._sampler: Any = None

    @cached_property
    def _parts(self) -> tuple[dict[str, Rows], Any]:
        return pickle.loads(self._pickled)

    def rows_for(self, files: object) -> Rows | None:
        return self._parts[0].get(str(files))

    def sampler_for(self, dataset: Sized) -> object:
        rows, sampler = self._parts
        if _is_factory(sampler):
            sampler = sampler(dataset)
        elif sampler is not None and len(dataset) < len(rows.get(self._train_files, dataset)):
            raise ConfigError(
                "data.filter_overlong_prompts has removed rows, so the sampler's numbers would name other rows. "
                "Remove the long prompts from train_dataset, or pass a function that makes the sampler."
            )
        self._sampler = sampler
        return sampler

    @property
    def curriculum(self) -> Any:
        """The sampler, if it wants each step's batch from us."""
        wants_batch = hasattr(self._sampler, "update") and not verl_updates(self._sampler)
        return self._sampler if wants_batch else None


def _is_factory(sampler: object) -> bool:
    return isinstance(sampler, type) or (callable(sampler) and not isinstance(sampler, Iterable))


def _check_sampler(sampler: object, config: DictConfig, mode: Mode) -> None:
    if not (_is_factory(sampler) or (isinstance(sampler, Iterable) and isinstance(sampler, Sized))):
        raise TypeError(
            "sampler must have __iter__ and __len__, as a torch Sampler does, or be a function that makes one from "
            f"the dataset. Got a {type(sampler).__name__}."
        )
    if OmegaConf.select(config, "data.sampler.class_path"):
        raise ConfigError("The job has a sampler both in data.sampler and as an argument of run. Remove one.")
    if mode == "fully_async" and hasattr(sampler, "update"):
        raise ConfigError(
            "In fully_async mode the rollout reads prompts ahead of training, so a sampler's update() cannot "
            "steer it. Use colocated or separate mode."
        )


def provide(data: Data, config: DictConfig) -> None:
    """For the process that is about to make the data loaders. Each trainer does that in a place of its own."""
    for name, change in (("create_rl_dataset", _read_given_rows), ("create_rl_sampler", _use_given_sampler)):
        # Up to 0.8.0 they are in main_ppo.
        change.on(sys.modules[lookup.load_stable(name).__module__], data, config)


@patch("verl.trainer.ppo.utils:create_rl_dataset")
def _read_given_rows(
    data: Data,
    config: DictConfig,
    read_files: Original,
    files: object,
    data_config: DictConfig,
    tokenizer: object,
    processor: object,
    **options: object,
) -> Dataset:
    """The v1 trainer and the fully async rollouter take no dataset, and no trainer checks the prompts of its files."""
    if (rows := data.rows_for(files)) is None:
        dataset = read_files(files, data_config, tokenizer, processor, **options)
    else:
        dataset = _as_verl(rows, data_config, tokenizer, processor)
    prompts.check_dataset(dataset, config)
    return dataset


@patch("verl.trainer.ppo.utils:create_rl_sampler")
def _use_given_sampler(
    data: Data, config: DictConfig, make_sampler: Original, data_config: DictConfig, dataset: Dataset
) -> object:
    """The v1 trainer and the fully async rollouter take no sampler, and releases shuffle in different orders."""
    if (sampler := data.sampler_for(dataset)) is not None:
        return sampler
    maths = choice.chosen(config)
    if maths and data_config.shuffle and not (data_config.get("sampler") or {}).get("class_path"):
        return order.sampler(data_config, dataset, maths)
    return make_sampler(data_config, dataset)


def verl_updates(sampler: object) -> bool:
    """Up to 0.7.1 verl's trainer calls `update` itself, for a subclass of its own curriculum sampler."""
    return any(base.__name__ == "AbstractCurriculumSampler" for base in type(sampler).__mro__)


def _as_verl(rows: Rows, config: DictConfig, tokenizer: object, processor: object) -> Dataset:
    """verl's dataset class, which adds the fields that its release's trainer wants."""
    from verl.utils.dataset.rl_dataset import RLHFDataset

    class OwnRows(RLHFDataset):
        def _download(self, *_: object, **__: object) -> None:
            """There is no file."""

        def _read_files_and_tokenize(self) -> None:
            self.dataframe = self.maybe_filter_out_long_prompts(_Frame(rows, range(len(rows))))

    dataset = OwnRows([f"<{rows.name}>"], tokenizer, config, processor)
    if len(dataset) == 0:
        raise ConfigError("Every prompt of the dataset is longer than data.max_prompt_length. Raise that limit.")
    return dataset


class _Frame:
    """As much of a Hugging Face dataset as verl's class uses."""

    def __init__(self, rows: Rows, kept: range | list[int]) -> None:
        self._rows, self._kept = rows, kept
        #: The user's dataset, whole.
        self.given = rows.dataset

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, place: int) -> dict[str, Any]:
        # verl changes the row that it gets.
        return deepcopy(self._rows[self._kept[place]])

    def filter(self, keeps: Callable[[dict[str, Any]], bool], **_: object) -> _Frame:
        return _Frame(self._rows, [row for place, row in enumerate(self._kept) if keeps(self[place])])
