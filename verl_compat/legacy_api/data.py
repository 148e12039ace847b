"""The dataset whose rows have token ids, and the base classes of samplers."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

import torch
from torch.utils.data import Dataset, Sampler, SequentialSampler
from verl.utils.dataset import rl_dataset
from verl.utils.import_utils import load_extern_object
from verl.utils.model import compute_position_id_with_mask
from verl.utils.torch_functional import postprocess_data

from verl_compat.catalog.maths import maths_of
from verl_compat.errors import UnavailableError
from verl_compat.installed import source
from verl_compat.maths import order

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transformers import PreTrainedTokenizerBase
    from verl import DataProto


class RLHFDataset(rl_dataset.RLHFDataset):
    """For text. The installed class reads and filters the files."""

    def __init__(
        self,
        data_files: str | list[str],
        tokenizer: PreTrainedTokenizerBase,
        config: DictConfig,
        processor: object = None,
        max_samples: int = -1,
    ):
        if processor is not None:
            raise UnavailableError(
                f"The dataset of verl {source.current().release} is adapted only for models that take text, and this "
                f"one has a {type(processor).__name__}. Port the trainer to verl_compat.run."
            )
        super().__init__(data_files, tokenizer, config, processor, max_samples)

    def _build_messages(self, example: dict[str, object]) -> object:
        return example.pop(self.prompt_key)

    def __getitem__(self, item: int) -> dict[str, object]:
        row = self.dataframe[item]
        messages = self._build_messages(row)
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **self.apply_chat_template_kwargs
        )
        whole = torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])
        ids, mask = postprocess_data(
            whole, torch.ones_like(whole), self.max_prompt_length, self.tokenizer.pad_token_id, True, self.truncation
        )
        extra = row.get("extra_info") or {}
        asked = {"raw_prompt": (self.return_raw_chat, messages), "full_prompts": (self.return_full_prompt, text)}
        return {
            **row,
            **{name: value for name, (is_on, value) in asked.items() if is_on},
            **{name: extra.get(name, {}) for name in ("tools_kwargs", "interaction_kwargs")},
            "extra_info": extra,
            "index": extra.get("index", 0),
            "input_ids": ids[0],
            "attention_mask": mask[0],
            "position_ids": compute_position_id_with_mask(mask)[0],
            "raw_prompt_ids": ids[mask.bool()].tolist(),
        }


class AbstractSampler(Sampler):
    """A sampler that `data.sampler` names. It is built with `data_source` and `data_config`."""


class AbstractCurriculumSampler(AbstractSampler):
    @abstractmethod
    def update(self, batch: DataProto) -> None:
        """The trainer's loop calls it after each step."""


def create_rl_dataset(
    data_paths: str | list[str],
    data_config: DictConfig,
    tokenizer: PreTrainedTokenizerBase,
    processor: object,
    is_train: bool = True,
    max_samples: int = -1,
) -> Dataset:
    dataset = rl_dataset.get_dataset_class(data_config)
    if dataset is rl_dataset.RLHFDataset and source.current().tokenizes_rows:
        dataset = RLHFDataset
    # The classes that were written for 0.6.0 take no such limit.
    limit = {} if max_samples == -1 and source.current().release == "0.6.0" else {"max_samples": max_samples}
    return dataset(data_files=data_paths, tokenizer=tokenizer, processor=processor, config=data_config, **limit)


def create_rl_sampler(data_config: DictConfig, dataset: Dataset) -> Sampler:
    chosen = data_config.get("sampler") or {}
    if chosen.get("class_path"):
        return load_extern_object(chosen["class_path"], chosen["class_name"])(
            data_source=dataset, data_config=data_config
        )
    if not data_config.shuffle:
        return SequentialSampler(dataset)
    # The older order, so that a job which resumes goes on with the rows that it has not seen.
    return order.sampler(data_config, dataset, maths_of(source.current().release))
