from importlib.metadata import version

import pytest

from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.job_config import expert_lora

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.7.1")]
MOE = {"num_experts": 4}


@pytest.mark.parametrize(
    ("vllm", "sizes", "settings", "is_refused"),
    [
        ("0.11.0", MOE, {}, True),
        ("0.11.0+cu129", MOE, {}, True),
        ("0.11.0", MOE, {"target_modules": ["q_proj", "up_proj"]}, True),
        ("0.11.0", MOE, {"target_modules": ["q_proj", "v_proj"]}, False),
        ("0.11.0", MOE, {"exclude_modules": ".*experts.*"}, False),
        ("0.11.0", MOE, {"lora_rank": 0}, False),
        ("0.11.0", {}, {}, False),
        ("0.24.0", MOE, {}, False),
    ],
)
def test_lora_that_vllm_would_ignore_is_refused(tiny_job, monkeypatch, vllm, sizes, settings, is_refused):
    config = tiny_job("actor_rollout_ref.model.lora_rank=8")
    config.actor_rollout_ref.rollout.name = "vllm"
    config.actor_rollout_ref.model.update(settings)
    monkeypatch.setattr("importlib.metadata.version", lambda name: vllm if name == "vllm" else version(name))
    if is_refused and traits.VLLM_SERVES_ADAPTERS:
        with pytest.raises(ConfigError, match="ignores LoRA on a mixture's experts"):
            expert_lora.check(config, lambda: sizes)
    else:
        expert_lora.check(config, lambda: sizes)


@pytest.mark.engines
def test_a_job_is_refused_as_it_is_settled(tiny_job, tmp_path):
    from verl_compat.job_config.settling import checked_copy
    from verl_compat.testing.model import write_moe_model

    if not version("vllm").startswith("0.11.0") or not traits.VLLM_SERVES_ADAPTERS:
        pytest.skip("this vLLM gets merged weights, or serves LoRA on experts")
    config = tiny_job("actor_rollout_ref.model.lora_rank=8", rollout="vllm", model=write_moe_model(tmp_path / "moe"))
    with pytest.raises(ConfigError, match="ignores LoRA"):
        checked_copy(config)
    config.actor_rollout_ref.model.target_modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert checked_copy(config).actor_rollout_ref.model.lora_rank == 8
