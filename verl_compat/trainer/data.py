"""The datasets and the sampler that `run` was given, and how verl's trainers come to read them."""

from __future__ import annotations

import socket
import sys
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from copy import copy, deepcopy
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.agent_loop import media, prompts
from verl_compat.errors import ConfigError
from verl_compat.installed import lookup
from verl_compat.installed.choices import Mode
from verl_compat.installed.patching import patch
from verl_compat.maths import choice, order
from verl_compat.trainer.parcel import PackedList, Parcel

if TYPE_CHECKING:
    import numpy as np
    from ray import ObjectRef
    from torch.utils.data import Dataset

    from verl_compat.installed.protocols import Original

# The rows that the filter of long prompts reads at once.
_READ_TOGETHER = 256


def check_kind(name: str, dataset: Any) -> None:
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, str | Mapping) or hasattr(dataset, "iloc"):
        raise TypeError(
            f"{name} must be a list of dicts, a Hugging Face Dataset, or a torch Dataset with a length, "
            f"not a {type(dataset).__name__}."
        )
    if len(dataset) == 0:
        raise ConfigError(f"{name} is empty.")


class Rows:
    """A dataset's rows, each with the same columns, and with its number under `extra_info.index`."""

    #: verl's dataset of them, once the job has made it.
    in_verl: Dataset | None = None

    def __init__(self, name: str, dataset: Any, config: DictConfig, *, needs_answers: bool) -> None:
        check_kind(name, dataset)
        self.name, self.dataset, self._prompt_key = name, dataset, config.data.prompt_key
        answers = {config.data.reward_fn_key: name, "data_source": name, "reward_model": {"ground_truth": None}}
        self._required = [self._prompt_key, *(answers if needs_answers else ())]
        columns: dict[str, object] = {}
        # Any other dataset may make its rows slowly, so those are checked as they are read.
        for number, row in enumerate(dataset if isinstance(dataset, list | tuple) else [dataset[0]]):
            columns.update(self._checked(number, row))
        self._defaults = {**dict.fromkeys(columns), **answers}
        if not isinstance(dataset, list | tuple):
            for number, row in prompts.doubtful_rows(dataset, config):
                prompts.check_row(row[self._prompt_key], row.get("extra_info"), f"Row {number} of {name}")

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, numbers: list[int]) -> list[dict[str, Any]]:
        return [
            {
                **self._defaults,
                **self._checked(number, row),
                "extra_info": {"index": number, **(row.get("extra_info") or {})},
            }
            for number, row in zip(numbers, self._stored(numbers), strict=True)
        ]

    def in_stored_order(self) -> range | np.ndarray:
        """The rows' numbers, in the order in which they are read fastest."""
        return range(len(self)) if self._places is None else self._places.argsort(kind="stable")

    @cached_property
    def _places(self) -> np.ndarray | None:
        """Where a Hugging Face dataset has each row in its table."""
        import numpy as np
        from datasets import Dataset

        if type(self.dataset) is not Dataset:
            return None
        return np.arange(len(self)) if self.dataset._indices is None else self.dataset._indices.column(0).to_numpy()

    def _stored(self, numbers: list[int]) -> Sequence[Any]:
        if isinstance(self.dataset, PackedList):
            return self.dataset.rows(numbers)
        if len(numbers) > 1 and self._places is not None:
            start = int(self._places[numbers[0]])
            if self._places[numbers].tolist() != list(range(start, start + len(numbers))):
                return self.dataset.__getitems__(numbers)
            # A slice of the table is read several times as fast as a list of rows.
            table = copy(self.dataset)
            table._indices = None
            columns = table[start : start + len(numbers)]
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [self.dataset[number] for number in numbers]

    def _checked(self, number: int, row: object) -> Mapping[str, Any]:
        where = f"Row {number} of {self.name}"
        if not isinstance(row, prompts.DICT):
            raise ConfigError(f"{where} is a {type(row).__name__}. Each row must be a dict of columns.")
        if missing := [column for column in self._required if row.get(column) is None]:
            raise ConfigError(f"{where} has no column {' or '.join(map(repr, missing))}. It has {', '.join(row)}.")
        prompts.check_row(row[self._prompt_key], row.get("extra_info"), where)
        answer = row.get("reward_model", {"ground_truth": None})
        if not isinstance(answer, prompts.DICT) or "ground_truth" not in answer:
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
        for each in rows.values():
            # A sampler may hold the list, and change it.
            if isinstance(each.dataset, list | tuple) and sampler is None:
                each.dataset = PackedList(each.dataset)
        # Together, so that a sampler still refers to the dataset that it was given.
        is_empty = not rows and sampler is None
        self._parcel: Parcel | ObjectRef | None = (
            None if is_empty else Parcel((rows, sampler), train_dataset, val_dataset, sampler)
        )
        self._sampler: Any = None

    def move_to_object_store(self) -> None:
        """Once Ray is there. This process then keeps no copy, and the job's actors share one."""
        import ray

        if isinstance(self._parcel, Parcel):
            self._parcel = ray.put(self._parcel)

    @cached_property
    def _parts(self) -> tuple[dict[str, Rows], Any]:
        import ray

        if self._parcel is None:
            return {}, None
        return (self._parcel if isinstance(self._parcel, Parcel) else ray.get(self._parcel)).open()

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
    media.prepare_datasets()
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
        dataset = _from_files(files, read_files, data_config, tokenizer, processor, **options)
    elif rows.in_verl is not None:
        # A job that never validates has its training rows for that too.
        return rows.in_verl
    else:
        dataset = rows.in_verl = as_verl(rows, data_config, tokenizer, processor)
    prompts.check_dataset(dataset, config)
    return dataset


def _from_files(files: object, read_files: Original, *args: object, **options: object) -> Dataset:
    try:
        return read_files(files, *args, **options)
    except FileNotFoundError as error:
        raise ConfigError(
            f"The job reads its data on the node {socket.gethostname()}, which lacks a file of {files}: {error}. "
            "Ray may start the job on any node. Put data.train_files and data.val_files where every node sees them, "
            "or load them in your program and give them to run as train_dataset and val_dataset."
        ) from error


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


def as_verl(rows: Rows, config: DictConfig, tokenizer: object, processor: object) -> Dataset:
    """verl's dataset class, which adds the fields that its release's trainer wants."""
    from verl.utils.dataset.rl_dataset import RLHFDataset

    class OwnRows(RLHFDataset):
        def _download(self, *_: object, **__: object) -> None:
            """There is no file."""

        def _read_files_and_tokenize(self) -> None:
            self.dataframe = self.maybe_filter_out_long_prompts(_Frame(rows, range(len(rows)), processor is not None))

    dataset = OwnRows([f"<{rows.name}>"], tokenizer, config, processor)
    if len(dataset) == 0:
        raise ConfigError("Every prompt of the dataset is longer than data.max_prompt_length. Raise that limit.")
    return dataset


class _Frame:
    """As much of a Hugging Face dataset as verl's class uses."""

    def __init__(self, rows: Rows, kept: Sequence[int], has_media: bool) -> None:
        self._rows, self._has_media = rows, has_media
        #: The number of each row that the filter has left.
        self.kept = kept
        #: The user's dataset, whole.
        self.given = rows.dataset

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, place: int) -> dict[str, Any]:
        # verl changes the row that it gets.
        return deepcopy(self._rows.read([self.kept[place]])[0])

    def filter(self, keeps: Callable[[dict[str, Any]], bool], num_proc: int | None = None, **_: object) -> _Frame:
        """verl calls it once, on all the rows."""
        from torch.utils.data import DataLoader

        def kept_of(part: list[int]) -> list[int]:
            numbers = list(map(int, part))
            rows = zip(numbers, self._rows.read(numbers), strict=True)
            # To measure a prompt, verl changes it only where it puts pictures in.
            return [number for number, row in rows if keeps(deepcopy(row) if self._has_media else row)]

        # Forks share the rows. `Dataset.filter` would send each of its processes a copy.
        forks = {"num_workers": num_proc, "multiprocessing_context": "fork"} if (num_proc or 0) > 1 else {}
        parts = DataLoader(self._rows.in_stored_order(), _READ_TOGETHER, collate_fn=kept_of, **forks)
        return _Frame(self._rows, array("q", sorted(chain.from_iterable(parts))), self._has_media)
