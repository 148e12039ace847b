# What became of each public name that went away, or kept its path and changed its contract.
# Model-labelled from the source of the wheels. Plain moves are derived, in moves.txt.
# The code reads decisions.json: run `nox -s catalog` after a change here.
#
# Under the release that made the change, a row has `paths` (separated by white space) and one of:
#   identical: PATH   the same thing lives at PATH; for a module, each name keeps its name there
#   changed: HOW      there is a successor (`use`, or the same path) with another contract
#   gone: ADVICE      there is no successor
# `same by keyword: true` on a changed function: a call with at most one positional argument is not affected.
# A module's row covers whatever left it, and its submodules, in that release and has no closer row.
# `module:A,B` is short for `module:A module:B`.
# The sections after the releases are not about one release.

"0.5.0":
  - paths: verl.tools.base_tool:initialize_tools_from_config
    identical: verl.tools.utils.tool_registry:initialize_tools_from_config
  - paths: verl.utils.debug.performance:marked_timer
    identical: verl.utils.profiler.performance:marked_timer
  - paths: verl.utils.dataset.vision_utils
    gone: The MiniCPM-o helpers left the package. Preprocess in a dataset class of your own (data.custom_cls).
  - paths: verl.workers.rollout.sglang_rollout.async_sglang_server:AsyncSglangServer
    changed: It was respelled, and also generates from token ids.
    use: verl.workers.rollout.sglang_rollout.async_sglang_server:AsyncSGLangServer

"0.6.0":
  - paths: verl.utils.reward_score.math
    identical: verl.utils.reward_score.math_reward
  - paths: verl.utils.vllm_utils
    identical: verl.utils.vllm.patch
  - paths: verl.utils.megatron_utils:init_megatron_optim_config
    changed: It reads an optimizer config object, with no defaults of its own.
    use: verl.utils.megatron.optimizer:init_megatron_optim_config
  - paths: verl.utils.debug.empty_annotations verl.utils.debug.nvtx_profile verl.utils.debug.profile
    changed: The profilers are configured for each tool, under global_profiler and each role's profiler key.
    use: verl.utils.profiler
  - paths: verl.models.mcore.config_converter verl.models.transformers
    gone: These were internals of the model patches. apply_monkey_patch and hf_to_mcore_config apply the current ones.
  - paths: >-
      verl.single_controller.base.decorator verl.single_controller.base.megatron verl.single_controller.ray.megatron
    changed: Megatron has no worker or group classes of its own. Use Worker and RayWorkerGroup, and dispatch by mesh name.
    use: verl.single_controller.base.decorator:make_nd_compute_dataproto_dispatch_fn
  - paths: verl.single_controller.base.register_center
    gone: RayWorkerGroup finds the master address by itself.
  - paths: >-
      verl.third_party.vllm verl.workers.rollout.vllm_rollout.vllm_rollout
      verl.workers.rollout.vllm_rollout.fire_vllm_rollout
    gone: verl dropped its copies of vLLM 0.5.4 and 0.6.3. Generate through verl_compat.Rollout on a current vLLM.
  - paths: verl.trainer.config.algorithm:PFPPOConfig
    gone: algorithm.pf_ppo is a plain mapping.
  - paths: verl.trainer.config.config:CriticConfig,FSDPCriticConfig,MegatronCriticConfig
    changed: The critic's dataclasses have other fields, and Megatron's is McoreCriticConfig.
    use: verl.workers.config.critic
  - paths: verl.trainer.config.hybrid_entrypoint
    gone: The root config has no dataclass, and Ray's settings are under ray_kwargs.
  - paths: verl.workers.engine.fsdp.engine_impl
    changed: The engine takes separate model, engine, optimizer and checkpoint configs.
    use: verl.workers.engine.fsdp.transformer_impl
  - paths: verl.workers.engine.megatron.engine_impl
    changed: The engine takes separate model, engine, optimizer and checkpoint configs.
    use: verl.workers.engine.megatron.transformer_impl
  - paths: >-
      verl.workers.rollout.async_server verl.workers.rollout.sglang_rollout.async_sglang_server
      verl.workers.rollout.vllm_rollout.vllm_async_server
    changed: Rollout replicas own the servers. verl_compat.Rollout starts them on every release.
    use: verl.workers.rollout.replica:RolloutReplica
  - paths: verl.workers.rollout.chat_scheduler
    gone: Agent loops replaced chat schedulers and their callbacks. Subclass verl_compat.AgentLoop.

"0.6.1":
  - paths: verl.experimental.agent_loop.agent_loop:BatchExecutor
    gone: Reward workers score each sample as it arrives.
  - paths: verl.models.mcore.model_forward verl.models.mcore.model_forward_fused
    changed: The forward functions are generated. Ask the registry for a model's.
    use: verl.models.mcore.registry:get_mcore_forward_fn
  - paths: verl.models.transformers.npu_patch
    gone: These were internals of the NPU patches, which importing the module applies.
  - paths: verl.trainer.ppo.mismatch_helper
    changed: The functions have new names and arguments, and read algorithm.rollout_correction.
    use: verl.trainer.ppo.rollout_corr_helper
  - paths: >-
      verl.workers.config.reward_model verl.workers.roles.reward_model verl.workers.roles.reward_model_engine
    gone: A reward model runs as a server that the reward function calls. verl_compat.init_agent_loop_manager starts it.
  - paths: verl.utils.dataset.vision_utils:process_video
    changed: image_patch_size became the second parameter. Pass the others by keyword.
    same by keyword: true
  - paths: verl.workers.rollout.replica:RolloutReplica.init_colocated
    changed: It takes a worker group where it took a resource pool, in 0.6.1 only.

"0.7.0":
  - paths: verl.workers.roles.utils.losses
    identical: verl.workers.utils.losses
  - paths: verl.workers.roles.utils.padding
    identical: verl.workers.utils.padding
  - paths: verl.utils.npu_utils
    identical: verl.utils.npu_flash_attn_utils
  - paths: verl.experimental.reward.reward_loop.base:RewardLoopManagerBase
    identical: verl.experimental.reward_loop.reward_manager.base:RewardManagerBase
  - paths: verl.experimental.reward.reward_loop.naive:NaiveRewardLoopManager
    identical: verl.experimental.reward_loop.reward_manager.naive:NaiveRewardManager
  - paths: verl.experimental.reward.reward_loop.dapo:DAPORewardLoopManager
    identical: verl.experimental.reward_loop.reward_manager.dapo:DAPORewardManager
  - paths: verl.experimental.reward.reward_loop.registry:get_reward_loop_manager_cls
    identical: verl.experimental.reward_loop.reward_manager.registry:get_reward_manager_cls
  - paths: verl.experimental.reward.reward_loop.registry
    identical: verl.experimental.reward_loop.reward_manager.registry
  - paths: verl.experimental.reward
    changed: The reward workers and RewardModelManager take a resource pool where they took a worker group.
    use: verl.experimental.reward_loop
  - paths: verl.workers.roles
    changed: One worker serves actor and critic, with another constructor. verl_compat.Workers drives either kind.
    use: verl.workers.engine_workers:TrainingWorker
  - paths: >-
      verl.workers.rollout.sglang_rollout.sglang_rollout verl.workers.rollout.vllm_rollout.vllm_rollout_spmd
      verl.workers.sharding_manager verl.third_party.sglang
    gone: Rollout runs only as servers (rollout.mode=async). Generate and sync weights through verl_compat.Rollout.
  - paths: verl.workers.rollout.vllm_rollout.vllm_rollout_spmd:vLLMAsyncRollout
    identical: verl.workers.rollout.vllm_rollout.vllm_rollout:vLLMAsyncRollout
  - paths: verl.models.mcore.util
    changed: The packing helpers are named for their layout, thd or bshd.
    use: verl.models.mcore.util
  - paths: verl.models.transformers.npu_patch
    gone: These were internals of the NPU patches, which importing the module applies.
  - paths: verl.trainer.ppo.core_algos
    changed: The loss is chosen by algorithm.rollout_correction.loss_type.
    use: verl.trainer.ppo.core_algos:compute_policy_loss_bypass_mode
  - paths: verl.trainer.ppo.rollout_corr_helper:apply_rollout_correction
    changed: It selects the bypass_mode loss, which reads loss_type where this read use_policy_gradient.
    use: verl.trainer.ppo.rollout_corr_helper:apply_bypass_mode
  - paths: verl.utils.flops_counter:VALID_CONFIG_TYPE
    changed: The supported model types are the keys of a table of estimators.
    use: verl.utils.flops_counter:ESTIMATE_FUNC
  - paths: verl.utils.tensordict_utils:assign_non_tensor_dict
    changed: It takes the entries as keywords.
    use: verl.utils.tensordict_utils:assign_non_tensor
  - paths: verl.utils.transferqueue_utils:get_val_transferqueue_client
    changed: Training and validation share one client.
    use: verl.utils.transferqueue_utils:get_transferqueue_client
  - paths: verl.utils.tensordict_utils:pop
    changed: It pops one key where it popped a list of keys, which pop_keys does now.
  - paths: verl.utils.dataset.rl_dataset:RLHFDataset
    changed: Rows hold the raw prompt and a dummy_tensor where they held input_ids.
  - paths: verl.experimental.agent_loop.agent_loop:AgentLoopBase.init_class
    changed: verl no longer calls it. Subclass verl_compat.AgentLoop and override setup().
  - paths: verl.workers.rollout.replica:RolloutReplica.init_colocated
    changed: It takes a resource pool again, where 0.6.1 took a worker group.

"0.7.1":
  - paths: verl.workers.rollout.utils:get_free_port
    changed: It closes the socket and returns (port, None) unless with_alive_sock=True. verl_compat.get_free_port does so on every release.
    use: verl.utils.net_utils:get_free_port
  - paths: verl.workers.rollout.utils:run_unvicorn
    changed: It lets uvicorn pick the port and has no max_retries.
    use: verl.workers.rollout.utils:run_uvicorn
  - paths: verl.experimental.agent_loop.agent_loop:AgentLoopWorkerBase
    changed: AgentLoopWorker is a plain class now, with another constructor.
    use: verl.experimental.agent_loop.agent_loop:AgentLoopWorker
  - paths: verl.experimental.reward_loop.reward_manager.registry:REWARD_LOOP_MANAGER_REGISTRY
    identical: verl.experimental.reward_loop.reward_manager.registry:REWARD_MANAGER
  - paths: verl.models.mcore.patch_v012
    identical: verl.models.mcore.patch
  - paths: verl.trainer.config.config:RewardManagerConfig
    changed: It looks names up in the reward_loop registry, not in verl.workers.reward_manager.
    use: verl.workers.config.reward:RewardManagerConfig
  - paths: verl.workers.config.reward_model
    changed: RewardModelConfig has model_path and inference where it had model and rollout.
    use: verl.workers.config.reward
  - paths: verl.trainer.fsdp_sft_trainer
    changed: It takes another config schema (sft_trainer_engine.yaml).
    use: verl.trainer.sft_trainer:SFTTrainer
  - paths: verl.utils.dataset.sft_dataset
    changed: Rows hold a list of messages where they held a prompt and a response.
    use: verl.utils.dataset.multiturn_sft_dataset:MultiTurnSFTDataset
  - paths: verl.trainer.main_generation
    changed: It generates through servers and takes the ppo_trainer config.
    use: verl.trainer.main_generation_server
  - paths: verl.trainer.ppo.reward:compute_reward,compute_reward_async
    changed: The reward loop scores samples during rollout, and extract_reward(batch) only reads those scores.
    use: verl.trainer.ppo.reward:extract_reward
  - paths: verl.utils.memory_buffer
    gone: verl keeps no flat copy of Megatron's weights. The engine's get_per_tensor_param() streams them.
  - paths: verl.utils.profiler.profile:Profiler
    changed: It is a DistProfiler and takes the rank first.
    use: verl.utils.profiler.torch_profile:Profiler
  - paths: verl.utils.transferqueue_utils
    gone: 0.8.0 brings the module back, rewritten, with no client to create. Call the transfer_queue package directly.
  - paths: verl.utils.vllm.vllm_fp8_utils:FP8_BLOCK_QUANT_KWARGS
    gone: Set rollout.quantization=fp8, and the server builds these settings.
  - paths: >-
      verl.workers.fsdp_workers:RewardModelWorker verl.workers.megatron_workers:RewardModelWorker
      verl.workers.reward_model
    changed: A reward model runs as a server, not as a worker. verl_compat.init_agent_loop_manager starts it.
    use: verl.experimental.reward_loop:RewardLoopManager
  - paths: verl.workers.rollout.vllm_rollout.vllm_async_server
    changed: vLLM runs in the server's own processes, and the server is a plain class.
    use: verl.workers.rollout.vllm_rollout.vllm_async_server:vLLMHttpServer
  - paths: verl.workers.rollout.vllm_rollout.vllm_rollout:vLLMAsyncRollout
    changed: The worker holds only a client of the vLLM server, and no inference_engine.
    use: verl.workers.rollout.vllm_rollout.vllm_rollout:ServerAdapter
  - paths: verl.workers.utils.padding:no_padding_2_padding  # only its first parameter's name changed
    identical: verl.workers.utils.padding:no_padding_2_padding
  - paths: verl.trainer.ppo.utils:need_reference_policy,need_reward_model
    changed: It takes the config where it took the role mapping. verl_compat's function of this name takes the config on every release.
  - paths: verl.trainer.ppo.reward:load_reward_manager
    changed: It has no num_examine, and does not find managers registered in verl.workers.reward_manager. Subclass RewardManagerBase and write run_single.
  - paths: verl.experimental.reward_loop.reward_manager.base:RewardManagerBase
    changed: Its constructor requires compute_score.
  - paths: verl.workers.actor.dp_actor:DataParallelPPOActor.compute_log_prob
    changed: It returns a dict where it returned a tuple.
  - paths: verl.experimental.agent_loop.agent_loop:AgentLoopManager.generate_sequences
    changed: It no longer syncs weights or puts the servers to sleep, and an async caller gets a coroutine. verl_compat.Rollout means the same on every release.

"0.8.0":
  - paths: verl.tools.utils.tool_registry
    identical: verl.tools.tool_registry
  - paths: verl.experimental.agent_loop.prometheus_utils
    identical: verl.workers.rollout.utils
  - paths: verl.workers.sharding_manager.base verl.workers.sharding_manager.fsdp_ulysses
    identical: verl.utils.ulysses
  - paths: verl.workers.sharding_manager
    gone: The Ulysses sharding manager is in verl.utils.ulysses, and the engines need no other.
  - paths: verl.workers.fsdp_workers:create_device_mesh
    identical: verl.workers.engine.fsdp.utils:create_device_mesh
  - paths: verl.workers.fsdp_workers:get_sharding_strategy
    identical: verl.workers.engine.fsdp.utils:get_sharding_strategy
  - paths: verl.workers.fsdp_workers verl.workers.megatron_workers
    changed: The engine workers take an unpadded TensorDict, not a DataProto, and do not generate. verl_compat.Workers drives either kind.
    use: verl.workers.engine_workers:ActorRolloutRefWorker
  - paths: verl.workers.fsdp_workers:CriticWorker verl.workers.megatron_workers:CriticWorker
    changed: It has another constructor, and takes an unpadded TensorDict and a loss function. verl_compat.Workers drives either kind.
    use: verl.workers.engine_workers:TrainingWorker
  - paths: verl.workers.fsdp_workers:get_vl_model_vision_tower
    gone: Take the model's own `visual` module.
  - paths: verl.workers.megatron_workers:set_random_seed
    changed: The engine seeds itself from megatron.seed.
    use: verl.workers.engine.megatron.utils:set_random_seed
  - paths: verl.workers.actor verl.workers.critic
    changed: An engine runs the model, and the loss is a function given to the worker's set_loss_fn.
    use: verl.workers.engine
  - paths: verl.experimental.agent_loop.agent_loop:AsyncLLMServerManager
    changed: LLMServerClient generates, with another constructor, and LLMServerManager owns the servers. verl_compat.Rollout has a .client on every release.
    use: verl.workers.rollout.llm_server:LLMServerClient
  - paths: verl.experimental.agent_loop.agent_loop:GlobalRequestLoadBalancer
    changed: It takes the servers' handles where it took their ids.
    use: verl.workers.rollout.llm_server:GlobalRequestLoadBalancer
  - paths: verl.experimental.dataset verl.experimental.dynamic_dataset
    gone: Curriculum samplers and generated datasets have no equivalent. Pass your own train_sampler and train_dataset to the trainer.
  - paths: verl.interactions
    gone: Interactions have no equivalent. Write a custom agent loop (verl_compat.AgentLoop).
  - paths: verl.models.llama verl.models.qwen2 verl.models.mcore.qwen2_5_vl verl.models.mcore.model_initializer
    gone: verl has no Megatron models of its own. The Megatron engine builds them through mbridge.
  - paths: >-
      verl.models.mcore.model_forward verl.models.mcore.model_forward_fused verl.models.mcore.registry
      verl.models.mcore.util
    changed: The no_padding functions are named for the engine, and take its arguments.
    use: verl.models.mcore.registry:get_mcore_engine_forward_fn
  - paths: verl.models.mcore.patch:apply_patch_megatron_v012_with_torch_v28
    changed: The patch also covers torch 2.9.
    use: verl.models.mcore.patch:apply_patch_megatron_v012_with_torch_v28_v29
  - paths: verl.tools verl.tools.utils.tool_registry:initialize_mcp_tool
    gone: The example tools and MCP support left the package. Keep a tool of your own, on verl.tools.base_tool.BaseTool.
  - paths: verl.utils.megatron_peft_utils
    gone: The Megatron checkpoint manager saves and loads adapters.

"0.9.0":
  - paths: verl.utils.chat_template
    identical: verl.utils.tokenizer.chat_template
  - paths: verl.trainer.main_ppo:TaskRunner
    changed: It is already wrapped by ray.remote, so it cannot be subclassed. verl_compat.TaskRunner is a plain class on every release.
    use: verl.trainer.main_ppo_v0:TaskRunner
  - paths: verl.trainer.main_ppo_sync:apply_greedy_sampling_params
    identical: verl.trainer.ppo.v1.agent_loop_tq:apply_greedy_sampling_params
  - paths: verl.trainer.main_ppo_sync
    changed: It became the v1 trainer, with other constructors and hooks, which verl.trainer.main_ppo starts by default.
    use: verl.trainer.ppo.v1
  - paths: verl.utils.rollout_skip verl.workers.config.rollout:SkipConfig
    changed: SkipManager drives skipping, from skip.rollout, and there is no repeat_last action.
    use: verl.utils.skip
  - paths: verl.utils.megatron_peft_utils verl.utils.megatron_utils
    gone: These were internals of the Megatron engine, which does this work itself.
  - paths: verl.utils.vllm.npu_vllm_patch
    gone: These patches served vllm-ascend 0.11 and 0.13. apply_npu_vllm_patches applies the current ones.
  - paths: verl.utils.vllm.vllm_fp8_utils
    changed: The helpers cover other quantizations too, and the patches for each vLLM version are merged.
    use: verl.utils.vllm.vllm_quant_utils
  - paths: verl.workers.rollout.vllm_rollout.utils:get_device_uuid
    changed: It is a method of the platform that get_platform() returns.
    use: verl.plugin.platform:get_platform

"0.9.1":
  - paths: verl.workers.rollout.llm_server:DEFAULT_ROUTING_CACHE_SIZE
    identical: verl.workers.rollout.router:DEFAULT_ROUTING_CACHE_SIZE
  - paths: verl.utils.vllm.vllm_quant_utils
    gone: These were internals of quantized weight loading, which load_quanted_weights does.
  - paths: verl.workers.config verl.workers.engine.mindspeed
    gone: The mindspeed_megatron strategy was dropped. Use the megatron strategy.
  - paths: verl.experimental.agent_loop.agent_loop:AgentLoopBase.apply_chat_template
    changed: It has no remove_system_prompt. verl_compat.AgentLoop has apply_chat_template on every release.
    use: verl.experimental.agent_loop.agent_loop:AgentLoopBase.ct_build_initial_tokens
  - paths: verl.experimental.agent_loop.agent_loop:AgentLoopBase.ct_merge_non_assistant_msg
    changed: It was renamed.
    use: verl.experimental.agent_loop.agent_loop:AgentLoopBase.ct_merge_context_msg

# verl's paths that an import can swap for a stable name of ours with no change of meaning. Each is an alias too.
same contract:
  verl.trainer.main_ppo:TaskRunner: TaskRunner
  verl.utils.net_utils:get_free_port: get_free_port
  verl.workers.rollout.utils:get_free_port: get_held_port
  verl.experimental.fully_async_policy.agent_loop:FullyAsyncAgentLoopManager: FullyAsyncAgentLoopManager
  verl.experimental.fully_async_policy.agent_loop.agent_loop:FullyAsyncAgentLoopManager: FullyAsyncAgentLoopManager
  verl.experimental.fully_async_policy.ray_trainer:FullyAsyncRayPPOTrainer: FullyAsyncRayPPOTrainer
  verl.experimental.fully_async_policy.fully_async_main:create_resource_pool_manager: create_resource_pool_manager
  verl.experimental.fully_async_policy.fully_async_main:create_role_worker_mapping: create_role_worker_mapping
  verl.experimental.separation.utils:create_role_worker_mapping: create_role_worker_mapping

# Further aliases that the rows above do not give: the places to look, in order. A stable name means all its places.
aliases:
  verl.experimental.fully_async_policy.fully_async_main:create_resource_pool_manager: >-
    recipe.fully_async_policy.fully_async_main:create_resource_pool_manager create_resource_pool_manager
  verl.experimental.fully_async_policy.fully_async_main:create_role_worker_mapping: >-
    recipe.fully_async_policy.fully_async_main:create_role_worker_mapping create_role_worker_mapping
  verl.experimental.separation.utils:create_resource_pool_manager: create_resource_pool_manager
  verl.experimental.separation.ray_trainer:SeparateRayPPOTrainer: SeparateRayPPOTrainer
  verl.trainer.main_ppo_v0:BaseTaskRunner: TaskRunner
  verl.trainer.main_ppo_v0:TaskRunner: verl_compat.aliases.runner_actor:TaskRunnerActor

# What `check` advises where a member is missing or is called in another way.
advice:
  SeparateRayPPOTrainer._log_rollout: >-
    Its successor is _fit_dump_data. FullyAsyncRayPPOTrainer had it, and verl_compat's class of that name still does.
  SeparateRayPPOTrainer._collect_metrics: >-
    Its successor is _fit_collect_metrics. FullyAsyncRayPPOTrainer had it, and verl_compat's class of that name still does.
  ? SeparateRayPPOTrainer._prepare_generate_batch SeparateRayPPOTrainer._post_generate_batch
    SeparateRayPPOTrainer._process_batch_common
  : FullyAsyncRayPPOTrainer had it. Its steps are the _fit_ methods now.
  AgentLoopManager.sleep AgentLoopManager.wake_up: >-
    From 0.7.1 the checkpoint manager does this. verl_compat.Rollout has .sleep() and .wake() on every release.
  ? AgentLoopManager.server_addresses AgentLoopManager.server_handles AgentLoopManager.rollout_replicas
    AgentLoopManager.clear_kv_cache
  : From 0.8.0 LLMServerManager owns the servers. verl_compat.Rollout has .addresses, .client and .sync_weights() on
    every release.
  AgentLoopManager.create AgentLoopManager.__init__: >-
    verl_compat.Rollout.create(config, workers) starts it on every release.
  RayPPOTrainer.__init__: >-
    From 0.7.1 the reward comes from reward.custom_reward_function, not from reward_fn. verl_compat.run takes it on
    every release.
  register_policy_loss: It wants (loss, metrics) from 0.6.1, and four values before.

# Faults of verl's own that no other name of a key avoids. `check` reports a job or a config that meets a whole row:
#   keys: it sets one of these, under any of its names     values: to one of these (default: anything but null or false)
#   nearly: to one of these words, but for its capitals or punctuation
#   with, without: other settings, with their values, of which all, or none, must hold (`any`: it is set)
#   program: it starts this module                         script: this pattern is in the same script
#   under: the section of its keys                         where: a condition, as in config/decisions.py
job faults:
  - keys: actor_rollout_ref.rollout.mode
    nearly: [sync, async]
    where: 0.6.0-
    rule: invalid-value
    problem: names no mode that verl has
    advice: Write async or sync, in small letters.
  - keys: actor_rollout_ref.actor.kl_loss_type
    values: &straight_through [kl+, k1+, abs+, mse+, k2+, low_var_kl+, k3+]
    with: {actor_rollout_ref.actor.use_kl_loss: true}
    where: -0.7.1
    rule: invalid-value
    problem: raises NotImplementedError in the first update, with a `+` at its end,
    advice: It works from 0.8.0.
  - keys: algorithm.kl_penalty
    values: *straight_through
    with: {algorithm.use_kl_in_reward: true}
    where: -0.7.1
    rule: invalid-value
    problem: raises NotImplementedError in the first step, with a `+` at its end,
    advice: Leave the `+` out. It changes only the gradient, and a reward has none.
  - keys: >-
      actor_rollout_ref.actor.megatron.use_mbridge actor_rollout_ref.ref.megatron.use_mbridge
      critic.megatron.use_mbridge
    values: [false]
    where: engine megatron
    rule: invalid-value
    problem: is False, which the Megatron engine refuses
    advice: Set it to True. Only the legacy workers build models without mbridge.
  # vLLM 0.11 has these options, and neither 0.18, the oldest that 0.9 takes, nor 0.24.
  - under: actor_rollout_ref.rollout.engine_kwargs.vllm
    keys: >-
      cuda_graph_sizes disable_log_requests disable_mm_preprocessor_cache enable_lora_bias
      enable_multimodal_encoder_data_parallel eplb_log_balancedness eplb_step_interval eplb_window_size
      logits_processor_pattern lora_extra_vocab_size num_lookahead_slots num_redundant_experts override_pooler_config
      rope_scaling rope_theta swap_space task
    without: {actor_rollout_ref.rollout.name: sglang}
    where: 0.9.0-
    rule: invalid-value
    problem: is an option that vLLM no longer has
    advice: >-
      These releases need vLLM 0.18 or later, whose server refuses it. See `vllm serve --help` for its successor, such as
      mm_processor_cache_gb=0 for disable_mm_preprocessor_cache.
  - keys: reward_model.sandbox_fusion.url
    without: {reward_model.use_reward_loop: false, custom_reward_function.path: any}
    where: 0.6.1 async | 0.7.0
    rule: inert-key
    problem: is not read by the reward loop, so the model's code runs on the training machine
    advice: Start the job with `verl-compat run`. On 0.7.0, reward_model.use_reward_loop=False brings the sandbox back too.
  - program: verl.model_merger
    script: (?m)^[^#\n]*actor_rollout_ref\.model\.lora_rank=(?!0\b)
    where: -0.7.1
    rule: broken-contract
    problem: writes lora_alpha 0 for a PPO job's adapter, so that the adapter changes nothing,
    advice: Put the job's lora_alpha into lora_adapter/adapter_config.json. From 0.8.0 the checkpoint records it.
  - program: verl.trainer.main_eval
    without: {reward.custom_reward_function.path: any}
    where: 0.7.1-
    rule: config-read
    problem: reads config.reward, which its config lacks,
    advice: Give it +reward.custom_reward_function.path and +reward.custom_reward_function.name.

# Overrides that do not work as they expect, if their text has `pattern` and none of the project's code has `unless`.
override faults:
  - method: BaseTool.create
    pattern: \A(?![\s\S]*(\*\*\w|create_kwargs))
    subject: create_kwargs
    where: 0.6.0-
    rule: override-arguments
    problem: This tool's `create` takes no `create_kwargs`, so the TypeError becomes the tool's reply
    advice: Give it the parameters (instance_id=None, **kwargs).
  - method: BaseTool.execute
    pattern: \A[^)]*\bagent_data *(:[^=,)]*)?[,)]|\[["']agent_data["']\]
    subject: agent_data
    where: -0.6.1
    rule: override-arguments
    problem: This tool's `execute` needs `agent_data`, which it does not get, so the error becomes the tool's reply
    advice: verl passes it from 0.7.0. Name it as a parameter, and start the job with verl_compat.run or `verl-compat run`.
  - method: RewardManagerBase.run_single
    pattern: \.meta_info(\.get\(|\[[^]]*\](?! *=[^=]))
    unless: compute_score\.remote
    subject: meta_info
    rule: changed-contract
    where: 0.7.0-
    problem: An agent loop gives `run_single` a DataProto with an empty meta_info
    advice: So `validate` is never set there. Put what the reward needs into the row's extra_info.
  - method: RLHFDataset.__getitem__
    pattern: multi_modal_data["'](\] *=[^=]|:)
    subject: multi_modal_data
    rule: changed-contract
    where: 0.7.0-
    problem: verl's agent loops do not read a row's `multi_modal_data`
    advice: They find images only in the messages of raw_prompt. On 0.7.x, _build_messages also takes them out of the row.

# The fully async recipe's workers had these, and no wheel did.
recipe worker methods:
  - get_actor_weights_info
  - set_actor_weights_info
  - create_weight_sync_group
  - init_checkpoint_engine
  - sync_rollout_weights
  - sync_rollout_weights_by_checkpoint

# Names that transformers 4.57 has at its top and 5 has not, with what to use. Only those that training code uses.
transformers names:
  AutoModelForVision2Seq: AutoModelForImageTextToText
  AutoModelWithLMHead: AutoModelForCausalLM
  MODEL_FOR_VISION_2_SEQ_MAPPING: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
  SpecialTokensMixin: PreTrainedTokenizerBase
  HybridCache HybridChunkedCache OffloadedCache OffloadedStaticCache SinkCache SlidingWindowCache: DynamicCache

# The same for a tokenizer's methods.
tokenizer methods:
  batch_encode_plus prepare_for_model: Call the tokenizer itself.
  build_inputs_with_special_tokens: Call the tokenizer with add_special_tokens=True.
