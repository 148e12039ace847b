"""A prompt means the same on each release, in a dataset and in an agent loop."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from verl_compat.agent_loop import media, templates, tool_calls, verl_tools
from verl_compat.cluster import shipping
from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.installed.patching import patch
from verl_compat.reward import built_in, contract
from verl_compat.weight_sync import picture_cache

if TYPE_CHECKING:
    from datasets import Dataset
    from omegaconf import DictConfig
    from ray.actor import ActorHandle
    from verl.utils.dataset.rl_dataset import RLHFDataset

    from verl_compat.installed.protocols import Original

#: These encode the row's messages as they are. Another loop may make its prompt in any way.
_VERL_LOOPS = ("single_turn_agent", "tool_agent")
# The usual type comes first, since an abstract one takes several times as long to ask about.
DICT, _ITERABLE, _SIZED = dict | Mapping, list | Iterable, str | Sized
# What a chat template is taken to add to a message at most, in tokens.
_AROUND_MESSAGE = 28
Row = Mapping[str, Any]
Messages = Iterable[Mapping[str, object]]


class OverlongPromptError(ConfigError):
    """A prompt has more tokens than `data.max_prompt_length`, and may not be cut."""


def fit(tokens: list[int], limit: int, truncation: str, name: str = "The prompt") -> list[int]:
    """`truncation` is the value of `data.truncation`, which names the part that is cut away."""
    if len(tokens) <= limit:
        return tokens
    start = {"left": 0, "middle": limit // 2, "right": limit}.get(truncation)
    if start is None:
        raise OverlongPromptError(
            f"{name} has {len(tokens)} tokens, and data.max_prompt_length is {limit}. Raise it, or set "
            "data.filter_overlong_prompts=true. data.truncation=left, right or middle cuts a prompt that is only text."
        )
    return tokens[:start] + tokens[len(tokens) - (limit - start) :]


def is_first_encoding(loop: object) -> bool:
    """Each row has its own loop. Its first encoding is the prompt, and later ones may hold responses."""
    is_first = not vars(loop).get("_has_prompt")
    vars(loop)["_has_prompt"] = True
    return is_first


def check_row(prompt: object, extra_info: object, where: str) -> None:
    if isinstance(prompt, str) or not isinstance(prompt, _ITERABLE) or not all(isinstance(m, DICT) for m in prompt):
        raise ConfigError(f'{where} needs a list of messages as its prompt: [{{"role": "user", "content": ...}}].')
    for message in prompt:
        role, content = message.get("role"), message.get("content")
        only_calls = content is None and isinstance(calls := message.get("tool_calls"), Sized) and len(calls) > 0
        if not (isinstance(role, str) and role and (isinstance(content, _SIZED) or only_calls)):
            raise ConfigError(
                f"{where} has the message {message!r:.200}. Each message needs a 'role', and a text or a list of "
                "parts as its 'content'. Correct the row, or remove it."
            )
    if not (extra_info is None or isinstance(extra_info, DICT)):
        advice = "Parse it with json.loads." if isinstance(extra_info, str) else "Use None for an empty cell."
        raise ConfigError(f"{where} has {extra_info!r:.80} as its extra_info, which must be a dict. {advice}")


def check_media(prompt: Iterable[Row], beside: object, where: str) -> None:
    """From 0.7.0 verl's loops take pictures only from the messages."""
    has_media = isinstance(beside, Mapping) and any(each is not None and len(each) for each in beside.values())
    contents = (message.get("content") for message in prompt)
    parts = (part for content in contents if content is not None and not isinstance(content, str) for part in content)
    if has_media and all(part.get("type") == "text" for part in parts):
        raise ConfigError(
            f"{where} has its pictures only in multi_modal_data, which this verl ignores. Put each in a message, as "
            '{"type": "image", "image": ...}.'
        )


def doubtful_rows(table: Any, config: DictConfig, room: float = math.inf) -> Iterator[tuple[int, Row]]:
    """The rows that may be broken or have more than `room` bytes, with their numbers.

    Only those of a list or a Hugging Face dataset. Any other may make its rows slowly.
    """
    if isinstance(table, list | tuple) or getattr(table, "is_stored", False):
        yield from enumerate(table)
    elif hasattr(table, "select_columns") and table.format["type"] is None:
        # Without the other columns, no picture is decoded.
        names = [name for name in (config.data.prompt_key, "extra_info", "agent_name") if name in table.column_names]
        if not (numbers := _doubtful_numbers(table, config.data.prompt_key, room)):
            return
        batches = table.select_columns(names).select(numbers, keep_in_memory=True, new_fingerprint="rows").iter(1024)
        rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
        yield from zip(numbers, rows, strict=True)


def _doubtful_numbers(dataset: Dataset, prompt_key: str, room: float) -> list[int]:
    """Arrow can vouch for the usual row, whose messages are a role and a text, without making Python objects."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import compute

    types = dict(zip(dataset.data.schema.names, dataset.data.schema.types, strict=True))
    message, extra_info = getattr(types.get(prompt_key), "value_type", None), types.get("extra_info", pa.null())
    parts = {part.name: part.type for part in message} if isinstance(message, pa.StructType) else {}
    is_text = parts.keys() == {"role", "content"} and set(parts.values()) <= {pa.string(), pa.large_string()}
    if not (is_text and (pa.types.is_struct(extra_info) or pa.types.is_null(extra_info))):
        return list(range(len(dataset)))
    in_doubt = [np.zeros(0, bool)]
    for chunk in dataset.data.column(prompt_key).chunks:
        # NaN stands for what is missing.
        counts, roles, texts = (
            lengths.to_numpy(zero_copy_only=False).astype(float)
            for lengths in (
                compute.list_value_length(chunk),
                *(compute.binary_length(compute.struct_field(chunk.flatten(), name)) for name in ("role", "content")),
            )
        )
        rows = np.arange(len(chunk)).repeat(np.nan_to_num(counts).astype(int))
        sizes = np.bincount(rows, np.where(roles > 0, roles + texts + _AROUND_MESSAGE, np.nan), len(chunk))
        in_doubt.append(np.isnan(counts) | ~(sizes <= room))
    order = slice(None) if dataset._indices is None else dataset._indices.column(0).to_numpy()
    return np.concatenate(in_doubt)[order].nonzero()[0].tolist()


def check_dataset(dataset: RLHFDataset, config: DictConfig) -> None:
    """Refuse a row that cannot be trained on. `dataset` is verl's, and `config` is the whole job's.

    What cannot be seen here, such as the tokens of verl's tools and of pictures, is left to `hold_agent_loops`.
    """
    from verl.utils.dataset.rl_dataset import RLHFDataset

    if tool_calls.schemas_of(config) and getattr(dataset, "tokenizer", None):
        tool_calls.check_template(dataset.tokenizer, getattr(dataset, "processor", None), config)
    own = (getattr(type(dataset), name, None) for name in ("__getitem__", "_build_messages"))
    if tuple(own) != (RLHFDataset.__getitem__, RLHFDataset._build_messages) or not hasattr(dataset, "dataframe"):
        return
    media.check_dataset(dataset, config)
    files, data = list(getattr(dataset, "original_data_files", ["the dataset"])), config.data
    validates = config.trainer.val_before_train or config.trainer.test_freq > 0
    if not validates and files == _listed(data.val_files) != _listed(data.train_files):
        return
    name, default_loop = ", ".join(files).strip("<>"), config.actor_rollout_ref.rollout.agent.default_agent_loop
    limit, encode = data.max_prompt_length, _encoder(dataset, config, shows_tools=False)
    with_tools = _encoder(dataset, config, shows_tools=True)
    if data.filter_overlong_prompts and tool_calls.schemas_of(config):
        _filter_with_tools(dataset, config, name)
    checks_length = data.truncation == "error" and not data.filter_overlong_prompts
    room = limit - len(with_tools([{"role": "user", "content": ""}])) if checks_length else math.inf
    # What `run` was given has had the other checks already.
    given = getattr(dataset.dataframe, "given", None)
    if given is not None and not checks_length:
        return
    # A subset of the files knows which of their rows it has.
    prompt_key, kept = data.prompt_key, getattr(dataset.dataframe, "_indices", None)
    numbers = None if kept is None else kept.column(0).to_pylist()
    for place, row in doubtful_rows(dataset.dataframe if given is None else given, config, room):
        prompt, loop = row.get(prompt_key), row.get("agent_name") or default_loop
        is_verl = loop in _VERL_LOOPS
        where = f"Row {numbers[place] if numbers else place} of {name}"
        if given is None:
            check_row(prompt if is_verl or isinstance(prompt, list) else [], row.get("extra_info"), where)
        # A token has at least one byte, so most prompts need no encoding.
        if is_verl and checks_length and len(str(prompt).encode()) > room:
            fit((with_tools if loop == tool_calls.LOOP else encode)(row[prompt_key]), limit, "error", where)


def hold_agent_loops(agent_loop_workers: Iterable[ActorHandle], config: DictConfig) -> None:
    """Before their first row, make these actors check rows, obey `data.truncation`, and call tools and score alike."""
    workers, limit = list(agent_loop_workers), config.actor_rollout_ref.rollout.prompt_length
    contract.score(workers, config)
    shipping.run_in(workers, _hold_worker, limit, config.data.truncation)
    picture_cache.hold_servers(workers, config)
    built_in.match_in_scorers(workers, config)
    verl_tools.hold(workers, config)
    tool_calls.count_in_every_row(workers, config)


def _listed(files: str | Iterable[str] | None) -> list[str]:
    return [files] if isinstance(files, str) else list(files or ())


def _filter_with_tools(dataset: RLHFDataset, config: DictConfig, name: str) -> None:
    """verl's filter measured the prompts without them."""
    measuring = copy(dataset)
    measuring.tokenizer = tool_calls.showing_tools(dataset.tokenizer, config)
    measuring.processor = dataset.processor and tool_calls.showing_tools(dataset.processor, config)
    dataset.dataframe = measuring.maybe_filter_out_long_prompts(dataset.dataframe)
    if not len(dataset.dataframe):
        raise OverlongPromptError(f"With the tools, every prompt of {name} is over data.max_prompt_length. Raise it.")


def _encoder(dataset: RLHFDataset, config: DictConfig, *, shows_tools: bool) -> Callable[[Messages], list[int]]:
    options = {**templates.options_of(config), "add_generation_prompt": True, "tokenize": False}
    template = dataset.processor or dataset.tokenizer
    template = tool_calls.showing_tools(template, config) if shows_tools else template

    def encode(messages: Messages) -> list[int]:
        try:
            text = template.apply_chat_template(list(messages), **options)
        except Exception:
            # verl's agent loops have their own ways with some templates, and report the rest.
            return []
        return dataset.tokenizer.encode(text, add_special_tokens=False)

    return encode


def _hold_worker(worker: object, limit: int, truncation: str) -> None:
    media.hold_worker(worker)
    _name_bad_row.on(worker)
    _fit_encoded_prompt.apply(limit, truncation)
    _cap_prompt.apply(truncation)
    _fit_tokenized_prompt.apply(limit, truncation)


class _Opening(dict[str, object]):
    """The first message of a row's prompt."""


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._run_agent_loop")
async def _name_bad_row(run: Original, /, *args: object, **row: Any) -> object:
    """A chat template makes an empty prompt, or "nan", of a broken message. And verl's errors name no row."""
    info = row.get("extra_info")
    index = info.get("index") if isinstance(info, Mapping) else row.get("index")
    where = "A row" if index is None else f"Row {index} (extra_info.index) of {row.get('data_source', 'the data')}"
    if row["agent_name"] in _VERL_LOOPS and (prompt := row.get("raw_prompt")) is not None:
        check_row(prompt, info, where)
        if traits.IMAGES_KEY:
            check_media(prompt, row.get("multi_modal_data"), where)
        if _fit_tokenized_prompt.when:
            row["raw_prompt"] = [*map(_Opening, prompt[:1]), *prompt[1:]]
    try:
        return await run(*args, **row)
    except OverlongPromptError as error:
        raise OverlongPromptError(f"{where} is too long. {error}") from None


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopBase.apply_chat_template", when=traits.LOOPS_APPLY_TEMPLATE)
async def _fit_encoded_prompt(limit: int, truncation: str, encode: Any, *args: object, **options: object) -> list[int]:
    """verl ignores data.truncation. It fails to batch a long prompt, or cuts it and a tool's result on the left."""
    given = inspect.signature(encode).bind(*args, **options).arguments
    unlimited = copy(encode.__self__)
    unlimited.rollout_config = SimpleNamespace(prompt_length=math.inf)
    tokens = await encode.__func__(unlimited, *args, **options)
    if given.get("remove_system_prompt") or not is_first_encoding(encode.__self__):
        return tokens
    has_media = any(given.get(name) for name in ("images", "videos", "audios"))
    return fit(tokens, limit, "error" if has_media else truncation)


@patch("verl.experimental.agent_loop.agent_loop:AgentLoopBase._cap_text_prompt_length", when=traits.LOOPS_CAP_PROMPTS)
def _cap_prompt(truncation: str, cap: Any, prompt_ids: list[int]) -> list[int]:
    """verl cuts a long prompt on the left, whatever data.truncation says."""
    return fit(prompt_ids, cap.__self__.rollout_config.prompt_length, truncation)


@patch(
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.apply_chat_template",
    when=~traits.LOOPS_SHARE_ENCODING,
)
def _fit_tokenized_prompt(
    limit: int, truncation: str, encode: Original, conversation: list[object], *args: object, **options: object
) -> object:
    """The agent loops of 0.6 call the tokenizer themselves, and then fail to batch a long prompt."""
    tokens = encode(conversation, *args, **options)
    is_prompt = isinstance(tokens, list) and isinstance(conversation[0], _Opening)
    return fit(tokens, limit, truncation) if is_prompt else tokens
