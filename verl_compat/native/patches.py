"""Every change that we make to verl's classes, modules or living objects, with its reason and its releases.

None lasts in the user's own process: each is made in an actor of the job, or undone when its call returns.
A test finds the functions under `native/` that replace something, and fails if one is not listed here.
The CPU backend has its own list, in `testing/backend/patches.py`, and `aliases.install()` only adds names to verl.
With `source=` it gives the program other classes, which `aliases/contracts.py` lists. `shipped.py` lists what it
changes in other projects.
"""

from __future__ import annotations

from typing import NamedTuple


class Patch(NamedTuple):
    #: Our function that makes it, under `verl_compat.native`.
    made_by: str
    #: What it replaces.
    target: str
    releases: str
    reason: str


PATCHES = (
    # Workers.
    Patch(
        "workers.mends:mending_new_groups",
        "RayWorkerGroup.spawn",
        "0.6.0-",
        "verl's trainers start their workers and build the models in one method, and Megatron needs mends in between.",
    ),
    Patch(
        "workers.megatron:_keep_value_head_apart",
        "mbridge's Bridge.load_weights",
        "0.6.0-",
        "With tied embeddings, mbridge cannot load a critic.",
    ),
    Patch(
        "workers.megatron:_accept_distributed_filesystem",
        "mbridge's Bridge.save_weights",
        "0.7.0-0.7.0",
        "verl passes an argument that the released mbridge does not take.",
    ),
    Patch(
        "workers.megatron:_accept_untying",
        "mbridge's Bridge.set_extra_args",
        "0.9.0-0.9.0",
        "verl passes a setting for the critic that Megatron does not have.",
    ),
    Patch(
        "workers.megatron:_accept_enable_mtp",
        "gptmodel_forward_no_padding",
        "0.7.1-0.7.1",
        "The value engine passes an argument under its old name.",
    ),
    Patch(
        "workers.merged_weights:install",
        "FSDPEngine.get_per_tensor_param",
        "0.7.0-0.8.0",
        "Where the rollout cannot get a LoRA adapter, it would sample from the base model.",
    ),
    Patch(
        "workers.merged_weights:_in_legacy_worker",
        "collect_lora_params, and the rollout's update_weights",
        "0.6.0-0.7.1",
        "The same, in a legacy worker.",
    ),
    Patch(
        "workers.snapshots:install",
        "save_model_to_cpu and restore_model_from_cpu",
        "0.7.1-",
        "The fully async trainer's snapshot shares its memory with offloaded weights.",
    ),
    Patch(
        "workers.mends:_forget_server",
        "the rollout adapter's server handle",
        "0.6.0-",
        "A worker would send its weights to the servers of a Rollout that was closed.",
    ),
    Patch(
        "pools:pin",
        "placement_group, as verl's pools call it",
        "0.6.0-",
        "verl has no setting that adds a resource to a pool's bundles, and waits for a pool with no limit.",
    ),
    # Rollout and reward.
    Patch(
        "rollout.implicit_sync:start",
        "AgentLoopManager.generate_sequences",
        "0.6.0-0.7.0",
        "Generating must not sync the weights or put the servers to sleep, as on later releases.",
    ),
    Patch(
        "rollout.implicit_sync:_over_sleeping_servers",
        "AgentLoopManager._initialize_llm_servers",
        "0.6.0-0.7.0",
        "vLLM starts only once in a worker, so a second Rollout takes over the servers of the first.",
    ),
    Patch(
        "agent_loops:_read_sample_column",
        "AgentLoopWorker._run_agent_loop",
        "0.6.0-0.7.1",
        "Agent loops cannot decode some rows greedily, which ReMax needs.",
    ),
    Patch(
        "agent_loops:separate_requests",
        "AsyncLLMServerManager.generate",
        "0.6.0-0.6.1",
        "Two requests of one conversation would have the same id in the engine.",
    ),
    Patch(
        "reward.reward_loop:_ask_for_raw_scores",
        "RewardLoopWorker._post_request",
        "0.7.0-",
        "vLLM before 0.12 would answer with probabilities, not scores.",
    ),
    Patch(
        "reward.reward_loop:_add_extra_info",
        "RewardLoopWorker.compute_score_disrm",
        "0.7.1-",
        "Agent loops read a field that a reward model's score does not have.",
    ),
    Patch(
        "reward.contract:hold_manager",
        "a reward manager's compute_score",
        "0.6.0-",
        "Each release passes a reward function other arguments, and none checks its result.",
    ),
    Patch(
        "reward.contract:hold_worker",
        "run_single, or reward_wrapper on 0.6.0",
        "0.6.0-",
        "Only some reward managers pass on an agent loop's extra fields and its number of turns.",
    ),
    # verl_compat.like. None of these is made without that key.
    Patch(
        "like.losses:replace_aggregation",
        "agg_loss and rearrange_micro_batches, in the workers",
        "0.6.0-",
        "verl has no setting for how micro-batches are formed and weighted.",
    ),
    Patch(
        "like.losses:_split_as_chosen",
        "get_seqlen_balanced_partitions",
        "0.6.0-",
        "Releases balance dynamic micro-batches by other sizes.",
    ),
    Patch(
        "like.losses:replace_policy_loss",
        "the job's entry in POLICY_LOSS_REGISTRY",
        "0.6.0-",
        "A policy loss is weighted as a whole, and releases give it other old log-probs.",
    ),
    Patch(
        "like.workers:_in_engine",
        "BaseEngine.train_batch",
        "0.7.0-",
        "The weights of a micro-batch depend on its mini-batch.",
    ),
    Patch(
        "like.workers:_in_legacy_fsdp",
        "update_policy and update_critic",
        "0.6.0-0.7.1",
        "The same, in a legacy FSDP worker.",
    ),
    Patch(
        "like.workers:_in_legacy_megatron",
        "forward_backward_batch",
        "0.6.0-0.7.1",
        "The same, in a legacy Megatron worker.",
    ),
    Patch(
        "like.trainer:TrainerMaths.__init__",
        "agg_loss, in the trainer",
        "0.6.0-",
        "The logged entropy is aggregated there.",
    ),
    # A user's algorithm.
    Patch(
        "datasets:provide",
        "create_rl_dataset and create_rl_sampler",
        "0.6.0-",
        "The v1 trainer and the fully async rollouter take no dataset or sampler.",
    ),
    Patch(
        "trainer.learning:Learning._watch_advantages",
        "compute_advantage",
        "0.6.0-",
        "An estimator in verl's registry does not get the batch, and nothing checks the scores.",
    ),
    Patch(
        "trainer.v1:V1Trainer._watch_advantages",
        "compute_advantage_for_multi_trajectories",
        "0.9.0-",
        "The same, in the v1 trainer.",
    ),
    Patch(
        "trainer.algorithm_rollouter:AlgorithmRollouter.init_workers",
        "generate_sequences_single and generate_sequences",
        "0.7.1-",
        "The rollouter drops the dataset's columns, and validates with no batch reward.",
    ),
    # Checkpoints.
    Patch(
        "trainer.saving:guard",
        "the trainer's _save_checkpoint",
        "0.6.0-",
        "A save that is cut off must leave the latest checkpoint whole.",
    ),
    Patch(
        "trainer.place_in_data:_add_notes",
        "the train loader's state_dict and sampler",
        "0.6.0-",
        "The state names neither its data nor, on 0.6, its order.",
    ),
    Patch(
        "trainer.place_in_data:check_before_workers",
        "PPOTrainer._init_dataloader",
        "0.9.0-",
        "The v1 trainer builds its loader and its workers in one method.",
    ),
    # Trainer.
    Patch(
        "trainer.launcher:launch",
        "main_ppo.TaskRunner",
        "0.6.0-0.6.0",
        "run_ppo takes no other task runner.",
    ),
    Patch(
        "trainer.lockstep:Lockstep._watch_sampling",
        "generate_sequences",
        "0.6.0-",
        "`fit` is one block, so the sample hooks, the filter and the batch reward go around this call.",
    ),
    Patch(
        "trainer.lockstep:Lockstep._watch_weight_sync",
        "CheckpointEngineManager.update_weights",
        "0.6.0-",
        "The weight hooks fire around this call.",
    ),
    Patch(
        "trainer.lockstep:Lockstep._watch_logging",
        "Tracking.log",
        "0.6.0-",
        "A step's metrics exist only as a local variable of `fit`.",
    ),
    Patch(
        "trainer.remax:mend_baseline",
        "generate_sequences and sleep_replicas",
        "0.6.0-0.7.1",
        "verl asks agent loops for ReMax's greedy baseline in a way that they do not read.",
    ),
    Patch(
        "trainer.v1:V1Trainer.__init__",
        "ReplayBuffer.poll_interval",
        "0.9.0-",
        "Each round of dynamic sampling would end with up to 2 s of waiting.",
    ),
    Patch(
        "trainer.v1:V1Trainer._watch_sampling",
        "ReplayBuffer.sample",
        "0.9.0-",
        "The v1 trainer only logs a failed agent loop, and takes replies in the order in which they end.",
    ),
    Patch(
        "trainer.v1:_keep_failures",
        "AgentLoopWorker._run_agent_loop",
        "0.9.0-",
        "It keeps the error of that failure.",
    ),
    Patch(
        "trainer.separate_wiring:WiredSeparateTrainer._fit_generate",
        "CheckpointEngineManager.sleep_replicas",
        "0.7.1-",
        "verl would put servers to sleep twice, though they have GPUs of their own.",
    ),
    Patch(
        "trainer.separate_wiring:WiredSeparateTrainer._init_async_rollout_manager",
        "AgentLoopManager.start_profile",
        "0.8.0-",
        "The separate trainer calls this method, which has moved to the servers' manager.",
    ),
    Patch(
        "trainer.fully_async:AsyncTrainer._fit_validate",
        "Tracking.log",
        "0.7.1-",
        "The validation's metrics are logged and never returned.",
    ),
)
