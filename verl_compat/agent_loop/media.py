"""A row's pictures reach the server and the trainer on each release, or the row is refused."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from PIL.Image import Image
    from transformers import ProcessorMixin
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AgentLoopWorker
    from verl.utils.dataset.rl_dataset import RLHFDataset

    from verl_compat.installed.protocols import Original

Row = Mapping[str, Any]
#: The arguments of verl's client that carry the pictures of a prompt. Empty for text.
Media = dict[str, Any]

_PICTURES, _OPTIONS = "image_data", "mm_processor_kwargs"
_PICTURE_TYPES = {"image", "image_url"}
_IS_READ = {"video": traits.LOOPS_READ_VIDEO, "audio": traits.LOOPS_READ_AUDIO}
_INSTALL = "Pictures need torchvision and qwen-vl-utils; `verl-compat doctor` says whether they work."
_TAKE_BIAS: tuple[str | None, ...] = ("vllm", "cpu")
# The lowest that vLLM takes.
_NEVER = -100.0


def has_any(row: Row) -> bool:
    """Whether the row's prompt is more than text."""
    return bool(_parts(row.get("raw_prompt")) or _in_column(row))


async def encode(
    row: Row, processor: ProcessorMixin | None, dataset: type[RLHFDataset] | None, config: DictConfig, **options: object
) -> tuple[list[int], Media]:
    """For a row with pictures. `dataset` is the job's class, and `options` go to the chat template."""
    messages = _flattened(row["raw_prompt"])
    if others := {part["type"] for part in _parts(messages)} - _PICTURE_TYPES:
        raise ValueError(f"encode handles text and pictures, and not {', '.join(sorted(others))}. Use self.processor.")
    if processor is None:
        raise _no_processor("A row", config)
    if dataset is None:
        pictures = await asyncio.to_thread(_older_pictures, row, processor)
    else:
        # A project's own dataset class may read pictures in its own way.
        read = getattr(dataset, "process_multi_modal_info", dataset.process_vision_info)
        pictures, *_ = await read(messages, image_patch_size=_patch_size(processor), config=config.data)
    _check_count(messages, pictures or ())
    settings = dict(config.data.get(_OPTIONS) or {})

    def tokens() -> list[int]:
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        return processor(text=[text], images=pictures, **{**settings, "return_tensors": "pt"})["input_ids"][0].tolist()

    return await asyncio.to_thread(tokens), {_PICTURES: pictures, **({_OPTIONS: settings} if settings else {})}


def check_request(prompt_ids: Sequence[int], media: Media, processor: ProcessorMixin | None) -> None:
    if _stands_for_pictures(prompt_ids, processor) and not media.get(_PICTURES):
        raise ValueError("The prompt has pictures, and the server would not see them. Call generate(..., **media).")


def for_training(data: Media | None, prompt_ids: Sequence[int], processor: ProcessorMixin | None) -> Media:
    """An output's `multi_modal_data`, which may be what `encode` gave, in the newest verl's spelling."""
    # verl's workers read the processor's options from the config themselves.
    data = {"images" if key == _PICTURES else key: value for key, value in (data or {}).items() if key != _OPTIONS}
    if _stands_for_pictures(prompt_ids, processor) and not (data.get("images") or data.get("image")):
        raise ValueError(
            "The prompt has pictures, and training would not see them. Return AgentOutput(..., multi_modal_data=media)."
        )
    return data


def check_dataset(dataset: RLHFDataset, config: DictConfig) -> None:
    """verl only warns of a processor that does not load, and its filter drops each row that it cannot read."""
    from pyarrow import compute

    table, name = getattr(dataset, "dataframe", None), config.data.get("image_key", "images")
    if table is None or name not in getattr(table, "column_names", ()):
        return
    if dataset.processor is None:
        column = table.data.column(name)
        if hasattr(column.type, "value_type") and compute.max(compute.list_value_length(column)).as_py():
            raise _no_processor(f"The column {name}", config)
    elif config.data.filter_overlong_prompts and not config.data.custom_cls.path:
        try:
            import_module("qwen_vl_utils")
        except ImportError as error:
            raise UnavailableError(f"verl cannot read the pictures of the column {name}: {error}. {_INSTALL}") from None


def prepare_datasets() -> None:
    """In the process that is about to read the data."""
    if traits.IMAGES_KEY:
        _accept_none.apply()


@patch("verl.utils.dataset.rl_dataset:RLHFDataset._build_messages", when=~traits.PUSHES_WEIGHTS)
def _accept_none(build: Any, example: dict[str, object]) -> object:
    """On 0.7.0 a row with None for its pictures or videos stops the job, or is dropped as an overlong prompt."""
    for column in (build.__self__.image_key, build.__self__.video_key):
        if example.get(column) is None:
            example[column] = []
    return build(example)


def hold_worker(worker: AgentLoopWorker) -> None:
    """In an agent loop worker, before its first row."""
    _prepare_row.on(worker, worker)
    if getattr(worker, "processor", None) is not None:
        _encode_with_processor.apply()


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop")
async def _prepare_row(
    worker: AgentLoopWorker, run: Original, /, sampling_params: dict[str, object], *args: object, **row: Any
) -> object:
    """verl trains without the pictures, videos or sound that it cannot read. Before 0.9.0 a response may hold a
    picture's placeholder, which stops the job."""
    processor = getattr(worker, "processor", None)
    # Another loop may read its row in any way.
    if row.get("agent_name") in ("single_turn_agent", "tool_agent") and (parts := _parts(row.get("raw_prompt"))):
        if processor is None:
            raise _no_processor("A row", worker.config)
        if lost := {part["type"] for part in parts if not _IS_READ.get(part["type"], True)}:
            raise UnavailableError(
                f"A row has {' and '.join(sorted(lost))}, which the agent loops of verl {detect().version} would leave "
                "out. They read video from 0.7.0, and audio from 0.8.0."
            )
        row["raw_prompt"] = _flattened(row["raw_prompt"])
        if not traits.IMAGES_KEY:
            row["multi_modal_data"] = {"image": await asyncio.to_thread(_older_pictures, row, processor)}
            _check_count(row["raw_prompt"], row["multi_modal_data"]["image"])
    if processor is not None and not traits.BANS_PLACEHOLDERS and choices.rollout_name(worker.config) in _TAKE_BIAS:
        sampling_params = {"logit_bias": dict.fromkeys(_placeholders(processor), _NEVER), **sampling_params}
    return await run(sampling_params, *args, **row)


@patch(
    "verl.experimental.agent_loop.single_turn_agent_loop:SingleTurnAgentLoop.run", when=~traits.SINGLE_TURN_HAS_PICTURES
)
async def _encode_with_processor(run: Any, /, sampling_params: dict[str, object], **row: Any) -> AgentLoopOutput:
    """The default loop of 0.6.0 gives a picture one token, and keeps it from the trainer."""
    loop = run.__self__
    media: Media = {}
    if has_any(row):
        tokens, media = await encode(row, loop.processor, None, loop.config, **loop.apply_chat_template_kwargs)
        loop.tokenizer = SimpleNamespace(apply_chat_template=lambda *_, **__: tokens)
    output = await run(sampling_params, **row)
    output.multi_modal_data = {"image": media[_PICTURES]} if media else {}
    return output


def _parts(messages: Iterable[Row] | None) -> list[Row]:
    """All that is not text."""
    contents = (each.get("content") for each in (() if messages is None else messages) if isinstance(each, Mapping))
    parts = (part for content in contents if content is not None and not isinstance(content, str) for part in content)
    return [part for part in parts if part.get("type", "text") != "text"]


def _flattened(messages: Iterable[Row]) -> list[Row]:
    """The dataset of 0.7.0 puts a column's whole dict where the picture or video belongs, and nothing can read that."""

    def flat(part: Row) -> Row:
        kind = part.get("type")
        return {**part[kind], "type": kind} if kind in ("image", "video") and isinstance(part.get(kind), dict) else part

    return [{**each, "content": [*map(flat, each["content"])]} if _parts([each]) else each for each in messages]


def _in_column(row: Row) -> list[Image]:
    return (row.get("multi_modal_data") or {}).get("image") or []


def _older_pictures(row: Row, processor: ProcessorMixin) -> list[Image]:
    """The dataset of 0.6 puts the pictures of its column beside the messages, and overlooks those inside them."""
    beside = iter(_in_column(row))
    pictures: list[Image] = []
    for part in _parts(row["raw_prompt"]):
        if part.get("image") is None and part.get("image_url") is None:
            pictures.extend(islice(beside, 1))
        else:
            pictures.append(import_module("qwen_vl_utils").fetch_image(part, image_patch_size=_patch_size(processor)))
    return [*pictures, *beside]


def _check_count(messages: Iterable[Row], pictures: Sequence[Image]) -> None:
    if (places := len(_parts(messages))) != len(pictures) or not pictures:
        raise ConfigError(
            f"A row's prompt has places for {places} pictures, and {len(pictures)} were found. Give it one <image> "
            "for each picture of its images column."
        )


def _patch_size(processor: ProcessorMixin) -> int:
    return getattr(processor.image_processor, "patch_size", 14)


def _placeholders(processor: ProcessorMixin) -> list[int]:
    """The trainer takes the token after Qwen's `vision_start` for the kind of a picture."""
    names = getattr(processor, "image_token", None), getattr(processor, "video_token", None), "<|vision_start|>"
    added = processor.tokenizer.added_tokens_encoder
    return [added[name] for name in names if name in added]


def _stands_for_pictures(prompt_ids: Sequence[int], processor: ProcessorMixin | None) -> bool:
    token = getattr(processor, "image_token_id", None)
    return token is not None and token in prompt_ids


def _no_processor(holder: str, config: DictConfig) -> ConfigError:
    from transformers import AutoProcessor, ProcessorMixin

    model = config.actor_rollout_ref.model
    try:
        loaded = AutoProcessor.from_pretrained(model.path, trust_remote_code=model.get("trust_remote_code", False))
    except Exception as error:
        cause = f"Its processor does not load: {' '.join(str(error).split())} {_INSTALL}"
    else:
        unknown = f"verl {detect().version} does not support its {type(loaded).__name__}"
        cause = unknown if isinstance(loaded, ProcessorMixin) else "It has none"
        cause += ". Choose another model, or take the pictures out."
    return ConfigError(f"{holder} has pictures, and verl has no processor for {model.path}. {cause}")
