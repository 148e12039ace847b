"""Makes verl's trainers read a user's own datasets and sampler, where they would read the config's files."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError
from verl_compat.native import lookup, prompts, replacing
from verl_compat.native.like import order, settings as like

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from verl_compat.trainer.data import Data


def provide(data: Data, config: DictConfig) -> None:
    """For the process that is about to make the data loaders. Each trainer does that in a place of its own."""
    read_files, make_sampler = map(lookup.load_stable, ("create_rl_dataset", "create_rl_sampler"))
    maths = like.chosen(config)

    def create_rl_dataset(files: Any, data_config: DictConfig, tokenizer: Any, processor: Any, **options: Any) -> Any:
        if (rows := data.rows_for(files)) is None:
            dataset = read_files(files, data_config, tokenizer, processor, **options)
        else:
            dataset = _as_verls(rows, data_config, tokenizer, processor)
        prompts.check_dataset(dataset, config)
        return dataset

    def create_rl_sampler(data_config: DictConfig, dataset: Any) -> Any:
        if (sampler := data.sampler_for(dataset)) is not None:
            return sampler
        if maths and data_config.shuffle and not (data_config.get("sampler") or {}).get("class_path"):
            return order.sampler(data_config, dataset, maths)
        return make_sampler(data_config, dataset)

    replacing.everywhere(read_files, create_rl_dataset)
    replacing.everywhere(make_sampler, create_rl_sampler)


def verl_updates(sampler: Any) -> bool:
    """Up to 0.7.1 verl's trainer calls `update` itself, for a subclass of its own curriculum sampler."""
    return any(base.__name__ == "AbstractCurriculumSampler" for base in type(sampler).__mro__)


def _as_verls(rows: Any, config: DictConfig, tokenizer: Any, processor: Any) -> Any:
    """verl's dataset class, which adds the fields that its release's trainer wants."""
    from verl.utils.dataset.rl_dataset import RLHFDataset

    class OwnRows(RLHFDataset):
        def _download(self, *_: Any, **__: Any) -> None:
            """There is no file."""

        def _read_files_and_tokenize(self) -> None:
            self.dataframe = self.maybe_filter_out_long_prompts(_Frame(rows, range(len(rows))))

    dataset = OwnRows([f"<{rows.name}>"], tokenizer, config, processor)
    if len(dataset) == 0:
        raise ConfigError("Every prompt of the dataset is longer than data.max_prompt_length. Raise that limit.")
    return dataset


class _Frame:
    """As much of a Hugging Face dataset as verl's class uses."""

    def __init__(self, rows: Any, kept: range | list[int]) -> None:
        self._rows, self._kept = rows, kept
        #: The user's dataset, whole.
        self.given = rows.dataset

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, place: int) -> dict[str, Any]:
        # verl changes the row that it gets.
        return deepcopy(self._rows[self._kept[place]])

    def filter(self, keeps: Any, **_: Any) -> _Frame:
        return _Frame(self._rows, [row for place, row in enumerate(self._kept) if keeps(self[place])])
