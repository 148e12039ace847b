"""What became of each config key. Translation, `explain` and the checker all read these tables.

A key also stands for everything under it. A condition is a set of alternatives joined by `|`, each of which
is a list of terms that must all hold: releases as `catalog.releases.read_ranges` reads them (`-0.7.0`, `0.7.1-`),
the workers in use (`legacy`, `engine`), the training backend (`fsdp`, `megatron`) or the rollout mode (`async`).
An empty one always holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from verl_compat.catalog import maths
from verl_compat.catalog.releases import previous
from verl_compat.config.tree import lineage

A = "actor_rollout_ref"
ACTOR, REF, ROLLOUT, MODEL = f"{A}.actor", f"{A}.ref", f"{A}.rollout", f"{A}.model"
CORRECTION = "algorithm.rollout_correction"
NEVER = "never"
#: Up to 0.7.1 it chooses the workers, and so which name of a setting is read.
WORKERS = "trainer.use_legacy_worker_impl"
#: The sections that held the reward's keys before `releases.REWARD_SECTION`.
OLD_REWARD = ("custom_reward_function", "reward_model", "sandbox_fusion")
#: The sections that only the fully async configs have.
ASYNC_SECTIONS = ("async_training.", "rollout.")
#: The sections that verl turns into dataclasses, which reject a key that they do not declare.
INSTANTIATED = (ACTOR, REF, ROLLOUT, MODEL, "critic", "reward.reward_model.rollout", "reward_model.rollout")


class Spelling(NamedTuple):
    """One name of a setting."""

    key: str
    #: Where verl reads the setting under this name.
    live: str = ""
    #: Other code reads the name too, so it stays when the value is copied to another.
    stays: bool = False
    #: Values that mean "not set", beyond the catalogued defaults.
    unset: tuple[object, ...] = ()
    #: This name's words for the values, in the same order for each name of the setting.
    words: tuple[object, ...] = ()


class Gone(NamedTuple):
    """A key without a successor."""

    key: str
    advice: str
    #: Values that the releases without the key behave like, beyond its default. `...` stands for any.
    harmless: tuple[object, ...] = ()
    #: Where it works when it is added with a plus.
    still_read: str = NEVER


class Unread(NamedTuple):
    """A key that is accepted and that nothing reads."""

    key: str
    where: str
    advice: str
    #: False if the job computes the same without it.
    lost: bool = True


class Value(NamedTuple):
    """Values that only some releases take."""

    key: str
    values: tuple[str, ...]
    works: str
    advice: str
    #: What to write where they do not work. With None they stay, so that verl refuses them too.
    instead: object = None
    lost: bool = True
    #: They are names in one of verl's registries, where a project may have entered its own.
    can_register: bool = False


class Meaning(NamedTuple):
    """Values that mean something else from the release ``since``. No values stands for any that is set."""

    key: str
    values: tuple[object, ...]
    since: str
    how: str
    #: The two values only swap their meanings, so each can be converted.
    swaps: bool = False


def _moved(old: str, new: str, since: str) -> tuple[Spelling, ...]:
    return Spelling(old, f"-{previous(since)}"), Spelling(new, f"{since}-")


def _reward_spellings() -> Iterator[tuple[Spelling, ...]]:
    names = ("enable", "enable_resource_pool", "n_gpus_per_node", "nnodes", "rollout")
    for old, new in {
        "custom_reward_function": "reward.custom_reward_function",
        "reward_model.model.path": "reward.reward_model.model_path",
        "reward_model.num_workers": "reward.num_workers",
        "reward_model.reward_kwargs": "reward.reward_kwargs",
        **{f"reward_model.{name}": f"reward.reward_model.{name}" for name in names},
    }.items():
        yield _moved(old, new, "0.7.1")
    yield (
        *_moved("reward_model.sandbox_fusion", "reward.sandbox_fusion", "0.7.1"),
        Spelling("sandbox_fusion", NEVER),
    )
    # 0.7.0 builds one manager in the driver from `reward_manager`, and one in the reward loop from the rest.
    for name, old in (("source", "reward_loop_source"), ("module.path", "reward_loop_module_path")):
        yield (
            Spelling(f"reward_model.{old}", "0.7.0"),
            Spelling(f"reward_manager.{name}", "0.7.0"),
            Spelling(f"reward.reward_manager.{name}", "0.7.1-"),
        )
    yield (
        *_moved("reward_model.reward_manager", "reward.reward_manager.name", "0.7.1"),
        Spelling("reward_manager.name", NEVER),
    )
    yield _moved("reward_manager.module.name", "reward.reward_manager.module.name", "0.7.1")


def _worker_spellings() -> Iterator[tuple[Spelling, ...]]:
    for role in (ACTOR, "critic"):
        yield (
            Spelling(f"{role}.grad_clip", "legacy fsdp"),
            Spelling(f"{role}.optim.clip_grad", "engine | megatron"),
        )
        # Only the dataclass forwards `warmup_style`, and the legacy actor reads the raw node.
        yield (
            Spelling(f"{role}.optim.warmup_style", "-0.5.0 fsdp", stays=True, unset=(None, "constant")),
            Spelling(f"{role}.optim.lr_scheduler_type", "0.6.0- fsdp"),
        )
    for role in (ACTOR, REF):
        for name, top, inner in (
            ("entropy_checkpointing", "legacy | 0.9.0-", "engine"),
            ("entropy_from_logits_with_chunking", "legacy | 0.9.0-", "engine"),
            ("use_torch_compile", "legacy | megatron", "engine"),
            ("ulysses_sequence_parallel_size", "", "engine"),
        ):
            yield Spelling(f"{role}.{name}", top), Spelling(f"{role}.fsdp_config.{name}", f"{inner} fsdp")
        yield (
            Spelling(f"{role}.strategy", "legacy | megatron | 0.8.0-", stays=True),
            Spelling(f"{role}.fsdp_config.strategy", "engine fsdp -0.7.1", stays=True),
        )
        yield (
            Spelling(f"{role}.router_replay", "legacy | 0.7.0"),
            Spelling(f"{role}.megatron.router_replay", "engine megatron 0.7.1-"),
        )
    yield (
        Spelling(f"{ACTOR}.qat", "legacy fsdp", stays=True),
        Spelling(f"{ACTOR}.fsdp_config.qat", "engine fsdp", stays=True),
    )
    yield _moved("critic.model.fsdp_config", "critic.fsdp", "0.8.0")
    yield (
        Spelling("critic.ulysses_sequence_parallel_size", "legacy"),
        Spelling("critic.model.fsdp_config.ulysses_sequence_parallel_size", "engine -0.7.1"),
        Spelling("critic.fsdp.ulysses_sequence_parallel_size", "0.8.0-"),
    )
    yield (
        Spelling("critic.forward_max_token_len_per_gpu", "legacy", unset=(0,)),
        Spelling("critic.ppo_infer_max_token_len_per_gpu", "engine"),
    )
    # 0.6.0 hard-codes flash attention, then copies `override_config` onto the model's own config.
    yield (
        Spelling(f"{MODEL}.override_config._attn_implementation", "-0.6.0", stays=True),
        Spelling(f"{MODEL}.override_config.attn_implementation", "0.6.1-", stays=True),
    )


def _other_spellings() -> Iterator[tuple[Spelling, ...]]:
    yield _moved("ray_init", "ray_kwargs.ray_init", "0.6.0")
    yield _moved("ray_init.timeline_json_file", "ray_kwargs.timeline_json_file", "0.6.0")
    yield _moved("trainer.profile_steps", "global_profiler.steps", "0.6.0")
    for name in ("controller_nsight_options", "worker_nsight_options"):
        yield _moved(f"trainer.{name}", f"global_profiler.global_tool_config.nsys.{name}", "0.6.0")
    yield _moved("algorithm.rollout_is_threshold", f"{CORRECTION}.rollout_is_threshold", "0.6.1")
    yield _moved("algorithm.rollout_is_veto_threshold", f"{CORRECTION}.rollout_token_veto_threshold", "0.6.1")
    yield (
        Spelling(f"{CORRECTION}.use_policy_gradient", "-0.6.1", words=(False, True)),
        Spelling(f"{CORRECTION}.loss_type", "0.7.0-", words=("ppo_clip", "reinforce")),
    )
    for old, name in (("skip_rollout", "enable"), ("skip_dump_dir", "dump_dir")):
        yield (
            Spelling(f"{ROLLOUT}.{old}", "-0.7.1"),
            Spelling(f"{ROLLOUT}.skip.{name}", "0.8.0"),
            Spelling(f"skip.rollout.{name}", "0.9.0-"),
        )
    yield _moved(f"{ROLLOUT}.skip.action", "skip.rollout.action", "0.9.0")
    # The rollout dataclass of 0.7.0 and earlier rejects this section, so our separate mode finds it on top.
    for name in ("backend", "engine_kwargs"):
        yield _moved(f"checkpoint_engine.{name}", f"{ROLLOUT}.checkpoint_engine.{name}", "0.7.1")
    name = "custom_backend_module"
    yield _moved(f"checkpoint_engine.{name}", f"{ROLLOUT}.checkpoint_engine.{name}", "0.8.0")
    name = "update_weights_bucket_megabytes"
    yield (
        *_moved(f"{ROLLOUT}.{name}", f"{ROLLOUT}.checkpoint_engine.{name}", "0.7.1"),
        Spelling(f"checkpoint_engine.{name}", NEVER),
    )
    # From the fully async recipe of 0.6.1 and 0.7.0, which no wheel holds.
    for name in ("test_freq", "total_epochs"):
        yield Spelling(f"trainer.{name}"), Spelling(f"rollout.{name}", "0.6.1-0.7.0")
    # Names from before 0.4.1, which projects' copies of the config still have.
    yield Spelling(f"{ROLLOUT}.multi_turn.max_assistant_turns"), Spelling(f"{ROLLOUT}.multi_turn.max_turns", NEVER)
    yield (
        Spelling("trainer.log_val_generations"),
        Spelling("trainer.val_generations_to_log_to_wandb", NEVER, unset=(0,)),
    )
    for fsdp in (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config"):
        yield (
            Spelling(f"{fsdp}.wrap_policy.min_num_params"),
            Spelling(f"{fsdp}.min_num_params", NEVER, unset=(0,)),
        )
    yield (
        *_moved(
            "critic.model.fsdp_config.wrap_policy.min_num_params", "critic.fsdp.wrap_policy.min_num_params", "0.8.0"
        ),
        Spelling("critic.model.fsdp_config.min_num_params", NEVER, unset=(0,)),
    )


#: Each row holds the names of one setting. The longest key that matches decides.
SPELLINGS = (*_reward_spellings(), *_worker_spellings(), *_other_spellings())

#: Keys that `conversions.py` rewrites, because their values change with their names.
CONVERTED = {
    "algorithm.rollout_is": f"From 0.6.1, {CORRECTION}.rollout_is names the level, and null is off.",
    "algorithm.rollout_is_level": f"From 0.6.1 it is the value of {CORRECTION}.rollout_is.",
    "algorithm.rollout_is_mode": f"From 0.6.1, masking is {CORRECTION}.rollout_rs.",
    "algorithm.rollout_is_threshold_lower": f"From 0.6.1 it is a bound of {CORRECTION}.rollout_rs.",
    f"{CORRECTION}.rollout_rs": "It came with 0.6.1, as token, sequence or geometric. From 0.7.1 those are called "
    "token_k1, seq_sum_k1 and seq_mean_k1, and there are k2 and k3 options too.",
    f"{CORRECTION}.rollout_rs_threshold": "From 0.7.1 it is 'lower_upper', and bounds the reciprocal ratio.",
    f"{CORRECTION}.rollout_rs_threshold_lower": "From 0.7.1 it is a part of rollout_rs_threshold.",
    "reward_model.reward_loop_class_name": "From 0.7.1, reward.reward_manager.name names the class.",
    f"{ACTOR}.checkpoint.contents": "It is split into save_contents and load_contents.",
    "critic.checkpoint.contents": "It is split into save_contents and load_contents.",
}
#: The values of rollout_rs up to 0.7.0, with their later names.
REJECTION_LEVELS = {"token": "token_k1", "sequence": "seq_sum_k1", "geometric": "seq_mean_k1"}


def _gone(parents: str, names: str, advice: str, *harmless: object) -> Iterator[Gone]:
    for parent in parents.split():
        for name in names.split():
            yield Gone(f"{parent}.{name}", advice, harmless)


_ROLES = f"{ACTOR} {REF} critic"
_PROFILER = "Use global_profiler and each role's profiler section."

GONE = (
    *_gone(f"{_ROLES} {ROLLOUT} reward_model", "profiler.discrete", _PROFILER),
    *_gone(f"{ACTOR} {REF} {ROLLOUT}", "profiler.all_ranks profiler.ranks", f"Use {A}.profiler on 0.5.0."),
    *_gone(_ROLES, "profile", _PROFILER),
    Gone(f"{A}.profiler", _PROFILER),
    Gone("trainer.npu_profile", _PROFILER),
    *_gone(
        f"{_ROLES} {ROLLOUT}",
        "profiler.tool_config.torch.step_start profiler.tool_config.torch.step_end",
        "Choose the steps with global_profiler.steps.",
    ),
    Gone(f"{ROLLOUT}.use_fire_sampling", "FIRE sampling has no successor."),
    Gone(f"{ROLLOUT}.chat_scheduler", "Write an agent loop."),
    *(
        Gone(f"async_training.{name}", advice, harmless, still_read="-0.7.0")
        for name, harmless, advice in (
            ("use_rollout_log_probs", (True,), f"Set {CORRECTION}.bypass_mode."),
            ("compute_prox_log_prob", (False,), f"Set {CORRECTION}.bypass_mode=False."),
            ("checkpoint_engine", (), f"Use {ROLLOUT}.checkpoint_engine."),
        )
    ),
    Gone(f"{ROLLOUT}.multi_turn.completion_callback", "Write an agent loop."),
    Gone(f"{ROLLOUT}.multi_turn.interaction_config_path", "Interactions are gone. Write an agent loop."),
    Gone(f"{ROLLOUT}.skip.max_dump_step", "List the steps in skip.rollout.steps."),
    *_gone(
        f"{MODEL} critic.model",
        "enable_gradient_checkpointing gradient_checkpointing_kwargs",
        "With Megatron, use megatron.override_transformer_config.recompute_granularity and the other recompute keys.",
    ),
    Gone("critic.kl_ctrl", "Use algorithm.kl_ctrl."),
    Gone(f"{REF}.model", f"The engine workers load the reference policy from {MODEL}.path.", (), "legacy"),
    *_gone(ROLLOUT, "nnodes n_gpus_per_node", "Separate mode reads rollout.nnodes and rollout.n_gpus_per_node."),
    Gone(f"{ACTOR}.sum_pi_squared_checkpointing", "The engine workers have no such option."),
    *_gone(_ROLES, "load_weight", "The Megatron engine always loads the weights."),
    *_gone(_ROLES, "checkpoint.mbridge_config", "Only Megatron checkpoints take it.", ...),
    *_gone(_ROLES, "megatron.grad_offload", "Gradients are offloaded with param_offload.", ...),
    *_gone(f"{ACTOR} {REF}", "router_replay", "Use the Megatron or VeOmni engine's router_replay."),
    Gone("data.sampler", "Curriculum samplers are gone. Give the trainer your own train_sampler."),
    Gone("data.datagen", "Generate data in a dataset class, named by data.custom_cls."),
    Gone("data.continuous_token", "From 0.9.1 continuous tokens are always on."),
    Gone(f"{CORRECTION}.rollout_token_veto_threshold", "The veto has no successor. See rollout_rs."),
    Gone(WORKERS, "From 0.8.0 there are only the engine workers.", ("disable",)),
    Gone("trainer.use_v1", "Before 0.9.0 there is only RayPPOTrainer.", (False,)),
    Gone("reward_model.num_workers", "Before 0.7.0 the agent loop's workers compute the rewards.", (...,)),
    Gone("reward_model.use_reward_loop", "From 0.7.1 the reward loop is always used."),
    Gone("reward_model.launch_reward_fn_async", "From 0.7.1 rewards are always computed asynchronously.", (True,)),
    *_gone(
        "reward_model",
        "strategy micro_batch_size micro_batch_size_per_gpu max_length use_dynamic_bsz profiler megatron "
        "forward_max_token_len_per_gpu ulysses_sequence_parallel_size nccl_timeout load_weight "
        "model.input_tokenizer model.override_config model.use_shm model.use_remove_padding "
        "model.use_fused_kernels model.fsdp_config",
        "From 0.7.1 an inference server runs the reward model. See reward.reward_model.rollout.",
    ),
    Gone("model_engine", "Before 0.8.0, choose Megatron with --config-name ppo_megatron_trainer."),
)

AGENT_LOOP = f"{ROLLOUT}.agent.default_agent_loop"
MULTI_TURN = f"{ROLLOUT}.multi_turn.enable"
CHUNKED_PREFILL = f"{ROLLOUT}.enable_chunked_prefill"
TRUNCATION = "data.truncation"
MAX_MODEL_LEN = f"{ROLLOUT}.max_model_len"
TOOL_FILES = ("tool_config_path", "function_tool_path", "interaction_config_path")
OVERLONG = "reward_model.overlong_buffer"
REWARD_KWARGS, REWARD_MANAGER = "reward.reward_kwargs", "reward.reward_manager.name"
PENALTY = f"{REWARD_KWARGS}.overlong_buffer_cfg"
#: verl's reward managers that have no penalty for overlong responses.
WITHOUT_OVERLONG = ("naive", "batch", "prime", "remote", "gdpo", "rate_limited")

LIKE = maths.KEY
OWN_SECTION = LIKE.partition(".")[0]
#: Only `verl_compat.run` reads these, and the keys under them.
OUR_KEYS = ("async_training.trainer_name", "ray_pg_extra_resources", OWN_SECTION)
#: `verl_compat.run` reads it on every release. Of verl's own trainers, only the v1 trainer does.
FILTER_GROUPS = "algorithm.filter_groups.enable"
V1_TRAINER = "0.9.0-"
FREEZE_TOWER = f"{ACTOR}.freeze_vision_tower"

#: What `explain` says of the keys that `features.py` and `verl_compat.run` give their effect.
NOTES = {
    MULTI_TURN: f"Up to 0.6.1 the synchronous SGLang rollout calls the tools. Others need {AGENT_LOOP}=tool_agent.",
    TRUNCATION: "verl's agent loops do not use it. Up to 0.7.1 an overlong prompt crashes; from 0.8.0 it is cut on "
    "the left. Jobs that verl_compat starts obey it.",
    OVERLONG: f"Only the DAPO recipe reads it. verl's dapo manager reads {REWARD_KWARGS}.overlong_buffer_cfg.",
    CHUNKED_PREFILL: "Before 0.9.1 verl does not pass False on to vLLM's servers.",
    f"{MODEL}.lora.rank": f"Only Megatron reads it. FSDP reads {MODEL}.lora_rank.",
    FREEZE_TOWER: "Jobs that verl_compat starts obey it under FSDP, on every release.",
    FILTER_GROUPS: "verl's own trainer reads it from 0.9.0. verl_compat.run reads it on every release.",
    LIKE: "Only verl_compat reads it. It chooses the job's maths: a release's, stable or installed.",
    maths.SOURCE_KEY: f"Only verl_compat reads it. The job has that release's maths, unless {LIKE} is set.",
}

#: Keys that left the YAML or joined it late, and that verl reads on every release when they are added.
ALWAYS_READ = (
    "data.gen_batch_size",
    "data.seed",
    f"{ROLLOUT}.layer_name_map",
    "algorithm.filter_groups",
    "trainer.remove_previous_ckpt_in_save",
)

_NO_SUCCESSOR = "The engine workers have no such option."

UNREAD = (
    Unread(FREEZE_TOWER, "engine", "The vision tower would be trained."),
    Unread(f"{ACTOR}.use_prefix_grouper", "engine", "Shared prefixes are computed for each sample.", False),
    Unread(f"{MODEL}.tiled_mlp.enabled", "engine", _NO_SUCCESSOR),
    Unread("critic.model.tiled_mlp.enabled", "engine", _NO_SUCCESSOR),
    Unread(f"{A}.nccl_timeout", "engine", _NO_SUCCESSOR),
    Unread("critic.nccl_timeout", "engine", _NO_SUCCESSOR),
    *(
        Unread(f"{fsdp}.dtype", "engine", f"Set {fsdp}.mixed_precision.param_dtype.")
        for fsdp in (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config", "critic.fsdp")
    ),
    *(
        Unread(key, "engine", f"Set {key}_per_gpu.")
        for key in (
            f"{ACTOR}.ppo_micro_batch_size",
            f"{REF}.log_prob_micro_batch_size",
            f"{ROLLOUT}.log_prob_micro_batch_size",
        )
    ),
    *(
        Unread(f"critic.{name}", "engine", "critic.ppo_max_token_len_per_gpu sizes the batches.", False)
        for phase in ("ppo", "forward")
        for name in (f"{phase}_micro_batch_size", f"{phase}_micro_batch_size_per_gpu")
    ),
    *(Unread(f"{role}.megatron.dist_checkpointing_prefix", "engine", _NO_SUCCESSOR) for role in _ROLES.split()),
    *(
        Unread(f"{ROLLOUT}.{name}", "async -0.7.0", "Agent loops sample without it before 0.7.1.")
        for name in ("top_k", "val_kwargs.top_k")
    ),
    Unread(f"{ROLLOUT}.ignore_eos", "async -0.8.0", "Generation stops at the end-of-sequence token."),
    *(Unread(f"{role}.load_weight", "engine", "The Megatron engine always loads them.") for role in _ROLES.split()),
    Unread(f"{ROLLOUT}.multi_turn.num_repeat_rollouts", "", f"Set {ROLLOUT}.n."),
    *(
        Unread(f"{section}.router_replay.replay_file", "", "Routes are replayed from memory.")
        for section in (ACTOR, REF, f"{ACTOR}.megatron", f"{REF}.megatron")
    ),
    Unread(f"{ROLLOUT}.over_sample_rate", "0.7.0-", "Only the synchronous SGLang rollout had it."),
    Unread(f"{ROLLOUT}.multi_stage_wake_up", "0.7.0-", "The servers always wake in stages.", False),
    *(
        Unread(f"reward_model.model.{name}", "0.7.1-", "The reward model's server has no such option.")
        for name in ("external_lib", "trust_remote_code")
    ),
)

_LOSS_MODE = f"{ACTOR}.policy_loss.loss_mode"
_PORT_MANAGER = "Only managers with RewardManagerBase.run_single are found. Port it, or use naive or dapo."
_MANAGERS = ("reward_model.reward_manager", REWARD_MANAGER)


def _registered(key: str, values: tuple[str, ...], works: str) -> Value:
    return Value(key, values, works, "Register your own under that name, or choose another.", can_register=True)


VALUES = (
    Value(f"{ROLLOUT}.mode", ("sync",), "-0.6.1", "Only async exists from 0.7.0.", "async"),
    Value(f"{ROLLOUT}.name", ("sglang_async",), "-0.4.1", "It is called sglang.", "sglang", lost=False),
    Value(f"{ROLLOUT}.multi_turn.format", ("chatml",), NEVER, "It is called hermes.", "hermes", lost=False),
    _registered(f"{ROLLOUT}.multi_turn.format", ("gpt-oss",), "0.6.0-"),
    _registered(f"{ROLLOUT}.multi_turn.format", ("qwen3_coder",), "0.7.1-"),
    _registered(f"{ROLLOUT}.multi_turn.format", ("gemma4",), "0.8.0-"),
    _registered(f"{ROLLOUT}.multi_turn.format", ("glm", "seed", "minimax", "kimi", "deepseek_v4"), "0.9.0-"),
    Value(f"{ROLLOUT}.name", ("trtllm",), "0.8.0-", "Use vllm or sglang."),
    Value(
        f"{ROLLOUT}.load_format",
        ("dummy_dtensor", "dummy_hf", "dummy_megatron"),
        "-0.5.0",
        "It is called dummy.",
        "dummy",
        lost=False,
    ),
    *(Value(key, ("batch", "prime"), "-0.6.1", _PORT_MANAGER) for key in _MANAGERS),
    *(_registered(key, ("remote",), "0.7.0-") for key in _MANAGERS),
    *(_registered(key, ("gdpo",), "0.7.1-") for key in _MANAGERS),
    Value(_LOSS_MODE, ("rollout_correction",), "0.6.1", f"Set {CORRECTION}.bypass_mode."),
    _registered(_LOSS_MODE, ("sapo", "cispo", "bypass_mode"), "0.7.0-"),
    _registered(_LOSS_MODE, ("dppo_tv", "dppo_kl"), "0.7.1-"),
    _registered(_LOSS_MODE, ("dro",), "0.9.0-"),
    _registered("algorithm.adv_estimator", ("optimal_token_baseline", "tir_optimal_token_baseline", "gdpo"), "0.7.1-"),
    *(Value(f"{role}.loss_agg_mode", ("token-sum",), "0.9.0-", "Choose another mode.") for role in (ACTOR, "critic")),
    Value(
        "checkpoint_engine.backend",
        ("nccl", "hccl", "nixl", "mooncake", "kimi_ckpt_engine"),
        "0.7.1-",
        "verl's checkpoint engines came with 0.7.1.",
    ),
    Value("model_engine", ("mindspeed",), "0.8.0-0.9.0", "Use the Megatron engine."),
    # On 0.6.x it swaps only the critic and the reward model, for experimental workers.
    Value(WORKERS, ("disable",), "0.7.0-", "The legacy workers do the same job.", "auto", lost=False),
)

MEANINGS = (
    *(
        Meaning(f"{role}.loss_agg_mode", values, since, how)
        for role in (ACTOR, "critic")
        for values, since, how in (
            (("seq-mean-token-sum-norm",), "0.7.1", "the loss is also divided by the number of sequences"),
            (("seq-mean-token-sum", "seq-mean-token-mean"), "0.6.1", "fully masked rows are not counted"),
        )
    ),
    Meaning(MAX_MODEL_LEN, (), "0.7.1", "the vLLM server obeys it instead of overwriting it"),
    Meaning(
        f"{ROLLOUT}.multi_turn.tool_response_truncate_side",
        ("left", "right"),
        "0.8.0",
        "it names the side that is cut off, and not the side that is kept",
        swaps=True,
    ),
    *(
        Meaning(key, (True,), "0.9.0", "only the steps listed in skip.rollout.steps are skipped")
        for key in (f"{ROLLOUT}.skip_rollout", f"{ROLLOUT}.skip.enable", "skip.rollout.enable")
    ),
)

#: Changes, by key and kind, that do not hold for a job that verl_compat starts.
BY_OUR_JOBS = ((TRUNCATION, "inert"), (FREEZE_TOWER, "inert"))
#: The same, unless the job has the installed release's maths.
BY_MATHS = (
    (f"{ACTOR}.loss_agg_mode", "meaning"),
    ("critic.loss_agg_mode", "meaning"),
    ("critic.ppo_micro_batch_size_per_gpu", "inert"),
)
#: Keys without which a job computes and saves the same. verl's own examples set them where they are not read.
SAME_RESULTS = (f"{A}.nccl_timeout", "critic.nccl_timeout")

#: The last parts of keys that verl cannot run with as null. Projects' dataclasses use null for "not set".
NEVER_NULL = (
    "strategy",
    "ranks",
    "grad_clip",
    "ulysses_sequence_parallel_size",
    "use_dynamic_bsz",
    "log_prob_use_dynamic_bsz",
    "use_remove_padding",
    "ppo_max_token_len_per_gpu",
    "log_prob_max_token_len_per_gpu",
)

#: The last parts of keys whose defaults are of one type, and that take others as well.
LOOSELY_TYPED = ("rollout_is", "rollout_is_threshold", "reshard_after_forward")

#: Defaults that differ between releases while the behaviour does not, or that `conversions.py` accounts for.
SAME_DEFAULTS = (
    f"{REF}.fsdp_config.forward_only",
    f"{REF}.megatron.forward_only",
    f"{ACTOR}.optim.warmup_style",
    f"{ACTOR}.optim.lr_warmup_steps",
    "critic.optim.warmup_style",
    "critic.optim.lr_warmup_steps",
    "critic.model.tokenizer_path",
    "reward_model.model.external_lib",
    "reward_model.model.trust_remote_code",
    "algorithm.rollout_is_threshold",
    f"{CORRECTION}.rollout_is_threshold",
)

#: The ends of keys whose old default could stop a job on another release, and changes no result. `build` pins each
#: unasked only where its condition holds.
RISKY_DEFAULTS = {
    # On 0.7 the separate modes switch to the engine workers, which misread False.
    ".use_remove_padding": "-0.6.1 | 0.8.0-",
    # Agent loops ignore top_k and ignore_eos on 0.6. `run` turns them on where a job needs them.
    ".rollout.mode": NEVER,
    ".return_raw_chat": NEVER,
    # These depend on the packages, the model and the GPUs that are there.
    "_mbridge": NEVER,
    ".expert_tensor_parallel_size": NEVER,
    ".update_weights_bucket_megabytes": NEVER,
    ".enable_chunked_prefill": NEVER,
    ".enforce_eager": NEVER,
    ".n_gpus_per_node": NEVER,
    ".num_workers": NEVER,
    # The old default is a null or a placeholder.
    ".data_loader_seed": "-0.6.1",
    ".profiler.ranks": NEVER,
    ".min_lr_ratio": NEVER,
    ".filter_groups.metric": NEVER,
    "reward_model.model.path": NEVER,
    "reward_model.model_path": NEVER,
}


def is_always_read(key: str) -> bool:
    return any(name in ALWAYS_READ for name in lineage(key))
