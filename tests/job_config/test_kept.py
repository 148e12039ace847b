"""What is changed or refused before a job starts that keeps its own verl."""

import json
from contextlib import nullcontext

import pytest

from verl_compat import ConfigError, VerlCompatWarning, detect
from verl_compat.catalog import replaced_code
from verl_compat.installed.source import ALLOW_LOSS, KEPT
from verl_compat.job_config import kept, settling
from wheels import unpacked

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"


@pytest.fixture
def keep(monkeypatch):
    monkeypatch.setenv(KEPT, "somewhere")
    kept.knows.cache_clear()


@pytest.fixture
def job(catalogued_job, keep):
    return catalogued_job


def test_other_jobs_are_left_alone(catalogued_job):
    config = catalogued_job("0.6.1", {f"{ROLLOUT}.name": "sglang"})
    before = config.copy()
    kept.adjust(config)
    assert config == before


@pytest.mark.parametrize(
    ("release", "settings", "cause"),
    [
        ("0.6.1", {f"{ROLLOUT}.name": "sglang"}, "not with sglang"),
        ("0.8.0", {f"{ROLLOUT}.name": "trtllm"}, "not with trtllm"),
        ("0.7.0", {"reward_model.enable": True, "reward_model.rollout.name": "sglang"}, "Set reward_model.rollout"),
        ("0.6.1", {"actor_rollout_ref.hybrid_engine": False}, "on their own GPUs"),
        ("0.7.0", {"rollout.nnodes": 1}, "on their own GPUs"),
    ],
)
def test_what_cannot_be_served_is_refused(job, release, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        kept.adjust(job(release, settings))


@pytest.mark.parametrize("megatron", ["0.14.0", "0.16.0rc1", "0.16.1"])
@pytest.mark.parametrize("release", ["0.6.1", "0.7.0", "0.7.1"])
def test_a_megatron_that_cannot_save_for_the_kept_verl_is_refused(job, release, megatron, tmp_path, monkeypatch):
    (folder := tmp_path / f"megatron_core-{megatron}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: megatron-core\nVersion: {megatron}\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = job(release, {f"{part}.use_remove_padding": False for part in (MODEL, ACTOR)})
    kept.adjust(config)
    config.actor_rollout_ref.actor.strategy = "megatron"

    with nullcontext() if release == "0.7.1" or megatron == "0.14.0" else pytest.raises(ConfigError, match="save"):
        kept.adjust(config)


@pytest.mark.engines
@pytest.mark.sampled("0.9.1")
def test_vllms_removed_options_are_replaced_and_unknown_ones_refused(job):
    known = {"enable-auto-tool-choice": True, "no_enable_prefix_caching": True, "compilation_config.mode": 0}
    config = job("0.6.1")
    options = config.actor_rollout_ref.rollout.engine_kwargs
    options.vllm = {**known, "swap_space": 4, "disable_mm_preprocessor_cache": True}

    kept.adjust(config)

    assert {key: value for key, value in options.vllm.items() if value is not None} == {
        **known,
        "mm_processor_cache_gb": 0,
    }
    with pytest.raises(ConfigError, match=f"Remove {VLLM}.num_scheduler_steps"):
        kept.adjust(job("0.6.1", {f"{VLLM}.num_scheduler_steps": 2}))


@pytest.mark.verl
@pytest.mark.sampled("0.6.0", "0.8.0")
def test_a_model_type_that_verl_does_not_know_is_not_packed(keep, tiny_job, tmp_path):
    config = tiny_job("critic.enable=true")
    shared = config.actor_rollout_ref
    kept.adjust(config)
    assert shared.model.use_remove_padding and config.critic.model.use_remove_padding

    file = tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "mamba9"}))
    shared.actor.ulysses_sequence_parallel_size = 2
    with pytest.raises(ConfigError, match="Ulysses needs packed samples"):
        kept.adjust(config)
    shared.actor.ulysses_sequence_parallel_size = 1
    with pytest.warns(VerlCompatWarning, match=f"verl {detect().version} does not know models of type mamba9"):
        kept.adjust(config)
    assert not any(part.get("use_remove_padding") for part in (shared.model, shared.actor, config.critic.model))


@pytest.mark.verl
@pytest.mark.sampled("0.6.0", "0.8.0")
def test_the_worker_refuses_what_the_driver_could_not_read(keep):
    from types import SimpleNamespace

    from verl.models.transformers import monkey_patch

    from verl_compat.kept_verl import packing

    model = SimpleNamespace(config=SimpleNamespace(model_type="mamba9"))
    with packing.refuse_unknown_model.on(monkey_patch), pytest.raises(ConfigError, match="use_remove_padding=False"):
        monkey_patch.apply_monkey_patch(model, 1, True)


@pytest.mark.wheels
@pytest.mark.parametrize("release", ["0.6.0", "0.6.1", "0.7.0", "0.7.1", "0.8.0"])
def test_no_release_passes_for_a_fork(release):
    server = unpacked(release) / "verl" / replaced_code.FOLDER / "vllm_async_server.py"
    assert "vLLMReplica.launch_servers" in dict(replaced_code.fingerprints(server.read_bytes()))
    assert replaced_code.changed_in(unpacked(release) / "verl") == []


@pytest.mark.wheels
def test_a_forks_change_to_code_that_would_not_run_is_refused(job, monkeypatch):
    source = (unpacked("0.6.1") / "verl" / replaced_code.FOLDER / "vllm_async_server.py").read_text()
    servers, sync = (job("0.6.1", {f"{ROLLOUT}.mode": mode}) for mode in ("async", "sync"))
    monkeypatch.setattr(kept, "_unpack_unknown_model", lambda *_: None)
    file = detect().path / replaced_code.FOLDER / "vllm_async_server.py"
    file.parent.mkdir(parents=True)

    reworded = source.replace("# 1. setup", "# First, set up").replace("max_tokens = self", "max_tokens = 0 + self")
    file.write_bytes(b"\xef\xbb\xbf" + reworded.replace("\n", "\r\n").encode())
    kept.adjust(servers)

    file.write_text(source.replace('"enable_sleep_mode": True', '"enable_sleep_mode": False'))
    with pytest.raises(ConfigError, match=r"has changed vLLMHttpServerBase\.launch_server in"):
        kept.adjust(servers)
    kept.adjust(sync)
    monkeypatch.setenv(ALLOW_LOSS, "1")
    kept.adjust(servers)


@pytest.mark.verl
def test_a_projects_dataset_may_choose_the_tool_loop(tiny_job, monkeypatch):
    config = tiny_job()
    rollout = config.actor_rollout_ref.rollout
    rollout.multi_turn.enable, rollout.multi_turn.tool_config_path = True, "tools.yaml"
    with pytest.raises(ConfigError, match="calls no tools by itself"):
        settling.settle(config.copy())
    monkeypatch.setenv(KEPT, "somewhere")
    settling.settle(config)
    assert rollout.agent.default_agent_loop == "single_turn_agent"
