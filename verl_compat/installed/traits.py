"""Every difference between releases that our code acts on, as a named trait.

A trait's probe is a path in verl's source: `module`, `module:Name`, `module:Class.member`, or one of these with
`(parameter)`. Its releases are those that have the path, and a test checks them on each wheel. The wheels of 0.7
leave out some folders of their own source, so there a part can be missing within its releases.

A trait has one meaning. Two differences that came together share a probe, under two names.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cache

from verl_compat.catalog.releases import KNOWN_RELEASES, read_ranges
from verl_compat.installed import lookup
from verl_compat.installed.detection import Installation, detect


class State(Enum):
    NOT_YET = "not yet"
    PRESENT = "present"
    NO_LONGER = "no longer"


@dataclass(frozen=True)
class Trait:
    probe: str
    releases: str

    @property
    def state(self) -> State:
        return _state(self, detect())

    def __invert__(self) -> Lacking:
        return Lacking(self)


@dataclass(frozen=True)
class Lacking:
    """`~trait`. It is true where the trait is false, and asks verl only when it is tested."""

    trait: Trait

    def __bool__(self) -> bool:
        return not self.trait


class Part(Trait):
    """Something of verl's that we use. True only while verl has it."""

    def __bool__(self) -> bool:
        return self.state is State.PRESENT


class Change(Trait):
    """A way of working that began with a release. The probe only dates it, so it stays true when the probe is gone."""

    def __bool__(self) -> bool:
        return self.state is not State.NOT_YET


@cache
def _state(trait: Trait, verl: Installation) -> State:
    path, _, parameter = trait.probe.rstrip(")").partition("(")
    if lookup.takes(path, parameter) if parameter else lookup.exists(path):
        return State.PRESENT
    first = min(map(KNOWN_RELEASES.index, read_ranges(trait.releases)))
    # A development version that is most like a release may still come before it.
    last_passed = KNOWN_RELEASES.index(verl.release) - verl.version.is_prerelease
    return State.NO_LONGER if first <= last_passed else State.NOT_YET


_PPO = "verl.trainer.ppo"
_ROLLOUT = "verl.workers.rollout"
_VLLM = f"{_ROLLOUT}.vllm_rollout"
_ASYNC = "verl.experimental.fully_async_policy"

# Workers.
LEGACY_WORKERS = Part("verl.workers.fsdp_workers", "0.4.1-0.7.1")
ENGINE_WORKERS = Change("verl.workers.engine_workers", "0.7.0-")
#: Every kind of worker can turn its LoRA adapter off, and so be its own reference policy.
DISABLES_ADAPTERS = Change("verl.workers.engine.base:BaseEngine.disable_adapter", "0.7.1-")
#: With `lora.merge` FSDP reads the weights before it takes the adapter out of them again.
SENDS_MERGED_LORA = Change(
    "verl.workers.engine.fsdp.transformer_impl:FSDPEngine._merged_lora_per_tensor_param", "0.9.0-"
)
FINISHES_ASYNC_SAVES = Part(
    "verl.workers.megatron_workers:ActorRolloutRefWorker.async_calls_finalize_fn_exec", "0.7.0-0.7.1"
)
#: The FSDP engine gives a padded batch the right attention mask.
MASKS_PADDED_BATCHES = Change("verl.workers.utils.padding:build_attention_mask_from_nested", "0.8.0-")
#: Engine workers mend a vision model's position ids when a batch arrives.
MENDS_POSITION_IDS = Part("verl.utils.tensordict_utils:maybe_fix_3d_position_ids", "0.7.1-")
#: The FSDP engine can leave the gradients unsynced until a mini-batch's last micro-batch.
DEFERS_GRADIENT_SYNC = Part("verl.workers.engine.fsdp.transformer_impl:FSDPEngine._gradient_sync_context", "0.9.0-")
#: A policy loss returns a dict of metrics. Without it, three fixed ones.
LOSSES_RETURN_METRICS = Change(f"{_PPO}.rollout_corr_helper", "0.6.1-")
#: Engine workers report a loss, and not the share of each micro-batch.
ADDS_UP_LOSSES = Change("verl.utils.metric.utils:Metric", "0.7.1-")
RESUMES_FROM_ADAPTERS = Change(
    "verl.utils.checkpoint.checkpoint_manager:BaseCheckpointManager.is_lora_only_state_dict", "0.9.0-"
)
#: A Megatron checkpoint says in which form it holds the optimizer. Without it, verl knows one form.
NAMES_MEGATRON_FORMAT = Change(
    "verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager._build_sharded_state_dict_metadata",
    "0.7.1-",
)
#: A Megatron checkpoint has a folder each for the model, the optimizer and the rest.
SPLITS_MEGATRON_CHECKPOINTS = Change(
    "verl.utils.checkpoint.megatron_checkpoint_manager:MegatronCheckpointManager._raise_for_old_layout", "0.9.0-"
)

#: `grpo_vectorized` centres the scores before it takes their variance.
EXACT_GROUP_STD = Change("verl.workers.utils.padding:build_attention_mask_from_nested", "0.8.0-")
#: A KL type may end in `+`.
KL_TAKES_PLUS = EXACT_GROUP_STD
#: `rollout_is_batch_normalize` leaves fully masked responses out of its mean.
SKIPS_MASKED_ROWS = Change(f"{_PPO}.rollout_corr_helper:apply_bypass_mode", "0.7.0-")

# Rollout.
#: A checkpoint engine manager brings the weights. Without it, waking the servers does.
PUSHES_WEIGHTS = Change("verl.checkpoint_engine.base:CheckpointEngineManager", "0.7.1-")
#: Checkpoint engines are found by name, in a registry.
ENGINE_REGISTRY = PUSHES_WEIGHTS
#: The servers have a manager of their own. Without it, the agent loop manager starts them.
SERVER_MANAGER = Change(f"{_ROLLOUT}.llm_server:LLMServerManager", "0.8.0-")
CLEARS_KV_CACHE = Change(f"{_ROLLOUT}.replica:RolloutReplica.clear_kv_cache", "0.7.0-")
#: A sync releases only the KV cache. Without it, the servers are woken even if they never slept.
RELEASES_KV_CACHE = Change(f"{_ROLLOUT}.replica:RolloutReplica.release_kv_cache", "0.8.0-")
#: Each request has an id of its own.
SEPARATE_REQUESTS = Change(f"{_ROLLOUT}.replica:TokenOutput.stop_reason", "0.7.0-")
#: A request may set its own `max_tokens`.
REQUESTS_TAKE_LIMIT = SEPARATE_REQUESTS
#: The servers are woken before they generate. Without it, only if `free_cache_engine` is on.
ALWAYS_WAKES_SERVERS = SEPARATE_REQUESTS
#: Agent loops sample greedily for the rows whose `__do_sample__` is false.
GREEDY_ROWS = Change(f"{_ROLLOUT}.llm_server", "0.8.0-")
#: An agent loop's pictures go under `images`. Without it, they go under `image`.
IMAGES_KEY = Change("verl.experimental.agent_loop.agent_loop:AgentLoopBase.process_vision_info", "0.7.0-")
#: Agent loops leave the encoding of a prompt to their base class. Without it, each calls the tokenizer.
LOOPS_SHARE_ENCODING = IMAGES_KEY
LOOPS_READ_VIDEO = IMAGES_KEY
LOOPS_READ_AUDIO = Change("verl.experimental.agent_loop.agent_loop:AgentLoopBase.process_multi_modal_info", "0.8.0-")
#: The default agent loop encodes a prompt with the processor, and passes its pictures on.
SINGLE_TURN_HAS_PICTURES = Change(f"{_PPO}.rollout_corr_helper", "0.6.1-")
#: vLLM never samples the token that stands for a picture.
BANS_PLACEHOLDERS = Change(f"{_ROLLOUT}.utils:get_vision_placeholder_token_ids", "0.9.0-")
#: A sync empties vLLM's cache of encoded pictures.
CLEARS_PICTURE_CACHE = BANS_PLACEHOLDERS
#: Agent loops encode messages with a method of their base class. From 0.8.0 it cuts what is too long.
LOOPS_APPLY_TEMPLATE = Part("verl.experimental.agent_loop.agent_loop:AgentLoopBase.apply_chat_template", "0.7.0-0.9.0")
LOOPS_CAP_PROMPTS = Part("verl.experimental.agent_loop.agent_loop:AgentLoopBase._cap_text_prompt_length", "0.9.0-")
#: Tools get `agent_data=`, and a tool's result is rendered with `data.apply_chat_template_kwargs`.
TOOLS_GET_AGENT_DATA = Change(
    "verl.experimental.agent_loop.tool_agent_loop:ToolAgentLoop._call_tool(agent_data)", "0.7.0-"
)
RESULTS_GET_TEMPLATE_OPTIONS = TOOLS_GET_AGENT_DATA
#: `tool_response_truncate_side` names the side that is cut off. Without it, the side that is kept.
NAMES_SIDE_TO_CUT = Change("verl.tools.function_tool", "0.8.0-")
#: The error that the model reads names the tool.
ERRORS_NAME_TOOL = NAMES_SIDE_TO_CUT
#: An agent loop worker builds the tools once. On 0.6 the loop's class does, and on 0.7 each row's loop.
WORKER_BUILDS_TOOLS = NAMES_SIDE_TO_CUT
#: A tool's result begins with what the chat template puts after the model's end token.
SEPARATES_TURNS = Change("verl.utils.tokenizer.chat_template:initialize_turn_separator", "0.9.0-")
#: What a tool puts in `agent_data.extra_fields` reaches the batch.
KEEPS_FIELDS_OF_TOOLS = PUSHES_WEIGHTS
#: HTTP servers start with any uvicorn. Without it, uvicorn 0.41 and later shut them down at once.
STARTS_ANY_UVICORN = Change(f"{_ROLLOUT}.utils:run_uvicorn", "0.7.1-")
VLLM_GETS_FALSE_FLAGS = Change(f"{_VLLM}.utils:_optional_bool_vllm_args", "0.9.1-")
VLLM_GETS_LARGE_WEIGHTS = Change(
    f"{_VLLM}.bucketed_weight_transfer:BucketedWeightSender._direct_send_large_weight", "0.8.0-"
)
VLLM_SERVES_ADAPTERS = Change(f"{_VLLM}.vllm_async_server:VLLM_LORA_INT_ID", "0.6.1-")
SGLANG_SERVES_ADAPTERS = Change(f"{_ROLLOUT}.sglang_rollout.utils:SGLANG_LORA_NAME", "0.8.0-")

# Reward.
#: Every reward manager awaits the function that it is given.
AWAITS_REWARD_FUNCTIONS = Change(f"{_PPO}.reward:extract_reward", "0.7.1-")
REWARD_ROUTER = Part("verl.experimental.reward_loop.router.naive_router", "0.7.0-")
#: A reward model can run on servers. Their pools and the rollout's have each other's names.
FIRST_REWARD_SERVERS = Part("verl.experimental.reward.reward_model", "0.6.1-0.6.1")

# Trainer.
RAY_TRAINER = Part(f"{_PPO}.ray_trainer:RayPPOTrainer", "0.4.1-")
V1_TRAINER = Change(f"{_PPO}.v1.trainer_base:PPOTrainer", "0.9.0-")
#: The entry point takes the tokenizer and the processor from the model's config.
MODEL_CONFIG_LOADS_TOKENIZER = V1_TRAINER
ASYNC_TRAINER = Part(f"{_ASYNC}.fully_async_trainer:FullyAsyncTrainer", "0.7.1-")
ASYNC_TRAINER_TAKES_PROCESSOR = Part(f"{_ASYNC}.fully_async_trainer:FullyAsyncTrainer(processor)", "0.7.1-0.7.1")
ROLLOUTER_TAKES_ROLES = Part(f"{_ASYNC}.fully_async_rollouter:FullyAsyncRollouter(role_worker_mapping)", "0.7.1-0.7.1")
TRAINER_TAKES_REWARD = Part(f"{_PPO}.ray_trainer:RayPPOTrainer(reward_fn)", "0.4.1-0.7.0")
#: RayPPOTrainer has a method for each call to its workers. Without it, `fit` makes the calls.
TRAINER_HAS_STAGES = Change(f"{_PPO}.ray_trainer:RayPPOTrainer._update_actor", "0.7.0-")
ROLLOUT_CORRECTION = Change(f"{_PPO}.rollout_corr_helper", "0.6.1-")
LAUNCHER_TAKES_RUNNER = Change("verl.trainer.main_ppo:run_ppo(task_runner_class)", "0.6.1-")
RUNTIME_ENV_TAKES_CONFIG = Part("verl.trainer.constants_ppo:get_ppo_ray_runtime_env(config)", "0.9.0-")
CHOOSES_DEVICE = Part("verl.utils.device:auto_set_device", "0.7.0-")
