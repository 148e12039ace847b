"""The dataset whose rows have token ids, and the base classes of samplers."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from torch.utils.data import Sampler, SequentialSampler
from verl.utils.dataset import rl_dataset
from verl.utils.import_utils import load_extern_object
from verl.utils.model import compute_position_id_with_mask
from verl.utils.torch_functional import postprocess_data

from verl_compat.catalog.maths import maths_of
from verl_compat.errors import UnavailableError
from verl_compat.installed import source
from verl_compat.maths import order


class RLHFDataset(rl_dataset.RLHFDataset):
    """For text. The installed class reads and filters the files."""

    def __init__(self, data_files: Any, tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1):
        if processor is not None:
            raise UnavailableError(
                f"The dataset of verl {source.current().release} is carried only for models that take text, and this "
                f"one has a {type(processor).__name__}. Port the trainer to verl_compat.run."
            )
        super().__init__(data_files, tokenizer, config, processor, max_samples)

    def _build_messages(self, example: dict[str, Any]) -> Any:
        return example.pop(self.prompt_key)

    def __getitem__(self, item: int) -> dict[str, Any]:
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
    def update(self, batch: Any) -> None:
        """The trainer's loop calls it after each step."""


def create_rl_dataset(
    data_paths: Any, data_config: Any, tokenizer: Any, processor: Any, is_train: bool = True, max_samples: int = -1
) -> Any:
    dataset = rl_dataset.get_dataset_class(data_config)
    if dataset is rl_dataset.RLHFDataset and source.current().tokenizes_rows:
        dataset = RLHFDataset
    # The classes that were written for 0.6.0 take no such limit.
    limit = {} if max_samples == -1 and source.current().release == "0.6.0" else {"max_samples": max_samples}
    return dataset(data_files=data_paths, tokenizer=tokenizer, processor=processor, config=data_config, **limit)


def create_rl_sampler(data_config: Any, dataset: Any) -> Any:
    chosen = data_config.get("sampler") or {}
    if chosen.get("class_path"):
        return load_extern_object(chosen["class_path"], chosen["class_name"])(
            data_source=dataset, data_config=data_config
        )
    if not data_config.shuffle:
        return SequentialSampler(dataset)
    # The older order, so that a job which resumes goes on with the rows that it has not seen.
    return order.sampler(data_config, dataset, maths_of(source.current().release))
