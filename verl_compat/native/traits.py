"""Named differences between releases. Each is true if the installed verl's source has what its probe names."""

from __future__ import annotations

from dataclasses import dataclass

from verl_compat import probes

_VLLM = "verl.workers.rollout.vllm_rollout"


@dataclass(frozen=True)
class Trait:
    probe: str

    def __bool__(self) -> bool:
        return probes.exists(self.probe)


# Workers.
LEGACY_WORKERS = Trait("verl.workers.fsdp_workers")
ENGINE_WORKERS = Trait("verl.workers.engine_workers")
#: Every kind of worker can turn its LoRA adapter off, and so be its own reference policy.
DISABLES_ADAPTERS = Trait("verl.workers.engine.base:BaseEngine.disable_adapter")
#: With `lora.merge` FSDP reads the weights before it takes the adapter out of them again.
SENDS_MERGED_LORA = Trait("verl.workers.engine.fsdp.transformer_impl:FSDPEngine._merged_lora_per_tensor_param")
FINISHES_ASYNC_SAVES = Trait("verl.workers.megatron_workers:ActorRolloutRefWorker.async_calls_finalize_fn_exec")

# Rollout.
#: A checkpoint engine manager brings the weights. Without it, waking the servers does.
PUSHES_WEIGHTS = Trait("verl.checkpoint_engine.base:CheckpointEngineManager")
CLEARS_KV_CACHE = Trait("verl.workers.rollout.replica:RolloutReplica.clear_kv_cache")
#: A sync releases only the KV cache. Without it, the servers are woken even if they never slept.
RELEASES_KV_CACHE = Trait("verl.workers.rollout.replica:RolloutReplica.release_kv_cache")
#: Each request has an id and a token limit of its own.
SEPARATE_REQUESTS = Trait("verl.workers.rollout.replica:TokenOutput.stop_reason")
#: Agent loops sample greedily for the rows whose `__do_sample__` is false.
GREEDY_ROWS = Trait("verl.workers.rollout.llm_server")
#: HTTP servers start with any uvicorn. Without it, uvicorn 0.41 and later shut them down at once.
STARTS_ANY_UVICORN = Trait("verl.workers.rollout.utils:run_uvicorn")
VLLM_GETS_FALSE_FLAGS = Trait(f"{_VLLM}.utils:_optional_bool_vllm_args")
VLLM_GETS_LARGE_WEIGHTS = Trait(f"{_VLLM}.bucketed_weight_transfer:BucketedWeightSender._direct_send_large_weight")
VLLM_SERVES_ADAPTERS = Trait(f"{_VLLM}.vllm_async_server:VLLM_LORA_INT_ID")
SGLANG_SERVES_ADAPTERS = Trait("verl.workers.rollout.sglang_rollout.utils:SGLANG_LORA_NAME")
