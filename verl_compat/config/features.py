"""Settings that a release accepts and ignores, unless it is given more than a renamed key."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING

from verl_compat.catalog import config_keys
from verl_compat.catalog.releases import REWARD_SECTION
from verl_compat.config.decisions import (
    AGENT_LOOP,
    CHUNKED_PREFILL,
    MODEL,
    MULTI_TURN,
    OVERLONG,
    PENALTY,
    REWARD_KWARGS,
    REWARD_MANAGER,
    ROLLOUT,
    TOOL_FILES,
    TRUNCATION,
    WITHOUT_OVERLONG,
)
from verl_compat.config.display import shown_value
from verl_compat.config.dropped import is_unused_model
from verl_compat.config.interpolation import has_reference, referent
from verl_compat.config.moves import home, spellings
from verl_compat.config.state import TranslationState
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig


_MODE, _ENGINE = f"{ROLLOUT}.mode", f"{ROLLOUT}.name"
# Megatron's fused layers, as Hugging Face's models name their parts.
_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
# Keys under `lora` that FSDP has nothing for, with the values at which they change nothing.
_MEGATRON_ONLY = {"type": "lora", "dropout": 0, "adapter_path": None, "exclude_modules": []}
_DEFAULT_ALPHA = {"lora_alpha": 16, "alpha": 32}


def keep_features(state: TranslationState) -> None:
    """Runs after the moves, so each setting has the target's name."""
    _keep_tools(state)
    _keep_overlong_penalty(state)
    _check_overlong_manager(state)
    for model in (MODEL, "critic.model"):
        _keep_lora(state, model)
    _check_truncation(state)
    _check_chunked_prefill(state)


def _keep_tools(state: TranslationState) -> None:
    """With agent loops, a row that has no `agent_name` gets one turn, whatever `multi_turn` says."""
    target = state.target
    has_tools = any(state.values.get(f"{ROLLOUT}.multi_turn.{name}") for name in TOOL_FILES)
    if not (has_tools and state.value(MULTI_TURN) is True and target.meets("0.6.0-")):
        return
    needed: dict[str, object] = {} if state.is_chosen(AGENT_LOOP) else {AGENT_LOOP: "tool_agent"}
    text = f"calls no tools by itself in verl {target.release}"
    if not target.meets("async"):
        if state.value(_ENGINE) != "vllm":
            return  # SGLang's synchronous rollout calls them.
        if state.is_chosen(_MODE):
            state.report(MULTI_TURN, "inert", f"{text}, with vLLM's sync mode. Set {_MODE}=async.", lost=True)
            return
        needed |= {_MODE: "async", "data.return_raw_chat": True}
    for key, value in needed.items():
        state.write(key, value, MULTI_TURN)
    if needed:
        settings = " and ".join(f"{key}={value}" for key, value in needed.items())
        text += f". It needs {settings}. A row that has an agent_name keeps that loop."
        state.report(MULTI_TURN, "meaning", text, to=tuple(needed))


def _keep_overlong_penalty(state: TranslationState) -> None:
    """The DAPO recipe hands this section to its reward manager. verl's own code looks in `reward_kwargs`."""
    target, switch = state.target, f"{OVERLONG}.enable"
    has_moved, is_dapo = target.meets(REWARD_SECTION), state.value(home(REWARD_MANAGER, target)) == "dapo"
    # Before the move the recipe may read the old keys, so they stay. Other managers would refuse the new ones.
    if not (has_moved or (is_dapo and target.meets("0.6.0-") and state.value(switch))):
        return
    keys = [key for key in state.values if key.startswith(f"{OVERLONG}.")]
    if keys and referent(state.values.get(penalty := home(PENALTY, target)), penalty) == OVERLONG:
        del state.values[penalty]  # The keys themselves take the place of the reference to them.
    for key in keys:
        new = PENALTY + key.removeprefix(OVERLONG)
        value = state.values.pop(key) if has_moved else state.values[key]
        needed = {new: value}
        if key == switch and value is not False:
            needed[f"{REWARD_KWARGS}.max_resp_len"] = "${data.max_response_length}"
            if is_dapo and f"{OVERLONG}.log" not in state.given:
                needed[f"{PENALTY}.log"] = False  # The recipe's default. The manager has none.
        written = {home(name, target): value for name, value in needed.items() if not _is_set(state, name)}
        for name, value in written.items():
            state.write(name, value, key)
        if has_moved:
            names = tuple(dict.fromkeys([new, *written]))
            state.report(key, "moved", f"is {' and '.join(names)} in verl {target.release}.", to=names)
        elif written:
            text = f"is read only by the DAPO recipe. verl {target.release} reads {' and '.join(written)}."
            state.report(key, "inert", text, to=tuple(written))


def _is_set(state: TranslationState, key: str) -> bool:
    return any(name.key in state.values for name in spellings(key))


def _check_overlong_manager(state: TranslationState) -> None:
    manager = home(REWARD_MANAGER, state.target)
    # Overrides alone do not tell: the project's YAML may choose the manager.
    is_known = manager in state.values or state.target.composed is not None
    if is_known and (name := state.value(manager)) in WITHOUT_OVERLONG:
        for key in (f"{OVERLONG}.enable", home(f"{PENALTY}.enable", state.target)):
            if key in state.values and state.value(key) is True:
                text = f"has no effect with the {name} reward manager. Set {manager}=dapo."
                state.report(key, "inert", text, lost=True)


def _keep_lora(state: TranslationState, model: str) -> None:
    """FSDP reads `lora_rank`. Given only Megatron's `lora.rank`, it trains all the weights."""
    target, section = state.target, f"{model}.lora."
    rank = state.value(f"{section}rank") if f"{section}rank" in state.values else None
    if target.backend != "fsdp" or not isinstance(rank, int) or rank <= 0 or is_unused_model(state, f"{model}.path"):
        return
    # Overrides alone may be for Megatron. They are left as they are where the target takes them.
    is_fsdp = target.composed is not None or any(".fsdp" in key or key.endswith(".strategy") for key in state.given)
    if not is_fsdp and target.release in config_keys.releases_with(f"{section}rank"):
        return
    flat = {name: state.value(f"{model}.{name}") for name in ("lora_rank", "lora_alpha", "target_modules")}
    if flat["lora_rank"] == rank:
        return
    nested = {key.removeprefix(section): state.value(key) for key in state.values if key.startswith(section)}
    node = SimpleNamespace(**flat, lora=nested)  # OmegaConf would call the resolvers in the values.
    try:
        to_fsdp_keys(node, model)
    except ConfigError as error:
        state.report(f"{section}rank", "invalid", f"cannot be translated for FSDP. {error}", lost=True)
        return
    converted = vars(node)
    for name, old in (("lora_rank", "rank"), ("lora_alpha", "alpha"), ("target_modules", "target_modules")):
        key, cause = f"{model}.{name}", section + (old if old in nested else "rank")
        if converted[name] != flat[name]:
            state.write(key, converted[name], cause)
            state.report(cause, "inert", f"is Megatron's. With FSDP, verl {target.release} reads {key}.", to=(key,))
        if old in nested and f"{section}rank" not in config_keys.defaults(target.release):
            del state.values[section + old]


def _check_truncation(state: TranslationState) -> None:
    """An agent loop tokenizes the row's messages again, and does not see what the dataset cut."""
    target = state.target
    if not (state.is_chosen(TRUNCATION) and target.meets("async")):
        return
    # A dataset of the project's own may well use it, and after the filter no prompt is too long.
    if state.value("data.custom_cls.path") or state.value("data.filter_overlong_prompts") is not False:
        return
    same, outcome = ("left", "is cut on the left") if target.meets("0.8.0-") else ("error", "crashes the agent loop")
    if state.is_readable(TRUNCATION) and state.value(TRUNCATION) != same:
        text = f"has no effect in verl {target.release}, where an overlong prompt {outcome}."
        state.report(TRUNCATION, "inert", f"{text} Set data.filter_overlong_prompts=True.", lost=True)


def _check_chunked_prefill(state: TranslationState) -> None:
    """verl leaves a false flag off vLLM's command line. The samples are the same, so nothing is dropped."""
    flag = f"{ROLLOUT}.engine_kwargs.vllm.no_enable_chunked_prefill"
    is_off = CHUNKED_PREFILL in state.values and state.value(CHUNKED_PREFILL) is False
    if is_off and state.target.meets("async -0.9.0") and state.value(_ENGINE) == "vllm" and flag not in state.values:
        text = f"is False, which verl {state.target.release} does not pass on to vLLM. "
        text += f"verl_compat.run and Rollout do. For verl's own entry point, add +{flag}=True, "
        text += "and set max_num_batched_tokens to at least the model's length."
        state.report(CHUNKED_PREFILL, "inert", text)


def to_fsdp_keys(model: DictConfig | SimpleNamespace, name: str) -> None:
    """Sets FSDP's LoRA keys of the section ``name`` from Megatron's. Raises ConfigError if FSDP cannot do the same."""
    nested = model.lora
    if model.lora_rank:
        flat = shown_value(f"{name}.lora_rank", model.lora_rank)
        raise ConfigError(f"{name}.lora.rank is {nested['rank']} and {name}.lora_rank is {flat}. Set only one.")
    if has_reference(nested.get("target_modules")):
        raise ConfigError(f"{name}.lora.target_modules is known only when the job starts. Write it out.")
    for key, harmless in _MEGATRON_ONLY.items():
        if nested.get(key, harmless) != harmless:
            raise ConfigError(
                f"Only Megatron reads {name}.lora.{key}. Unset it. FSDP's keys are lora_rank, lora_alpha, "
                f"target_modules, exclude_modules and lora_adapter_path, under {name}."
            )
    model.lora_rank = nested["rank"]
    if model.lora_alpha == _DEFAULT_ALPHA["lora_alpha"]:
        model.lora_alpha = nested.get("alpha", _DEFAULT_ALPHA["alpha"])
    if set(layers := nested.get("target_modules", _LAYERS)) != set(_LAYERS):
        model.target_modules = [part for layer in layers for part in _LAYERS.get(layer, [layer])]
