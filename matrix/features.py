"""The rows of the table of what has run, each with the tests that show it."""

from __future__ import annotations

import re


class Feature:
    """`tests` are pytest's ids below tests/, in which * stands for any text.

    `session` is the nox session whose environment they need, if `full` lacks it.
    """

    def __init__(self, name: str, *tests: str, session: str | None = None) -> None:
        self.name, self.session = name, session
        self.patterns = {test: re.compile("tests/" + ".*".join(map(re.escape, test.split("*")))) for test in tests}

    def is_shown_by(self, test: str) -> bool:
        return any(pattern.fullmatch(test) for pattern in self.patterns.values())


_MODES, _VLLM = "trainer/test_modes.py::test_", "engines/test_run.py::test_"
_NO_ASYNC = "engines/test_run.py::test_fully_async_is_refused*"
_NO_KEEP = "launch/test_keeping.py::test_an_older_installed_verl_*"
FEATURES = (
    Feature("Stable names", "installed/test_stable_names.py::*"),
    Feature("Aliases", "aliases/test_imports.py::*"),
    Feature("Aliases in workers", "aliases/test_ray.py::*"),
    Feature("`doctor`", "doctor/test_examination.py::test_every_fault_*", "doctor/*::test_a_good_install_*"),
    Feature("`build`", "config/test_building.py::*"),
    Feature("Trinity's configs", "config/test_trinity_releases.py::test_trinitys_own_*"),
    Feature("rllm's `sync_config`", "adapters/rllm/test_sync.py::test_the_installed_verl_*"),
    Feature("Trinity, unedited", "adapters/trinity/test_real_trinity.py::*", session="projects"),
    Feature("rllm, unedited", "adapters/rllm/test_real_rllm.py::*", session="projects"),
    Feature("`Rollout`, `Workers`", "rollout/test_hybrid.py::*"),
    Feature("Standalone replicas", "rollout/test_construction.py::test_standalone_*"),
    Feature("Reward model", "rollout/test_construction.py::test_a_reward_model_scores_*"),
    Feature("`colocated`", f"{_MODES}colocated"),
    Feature("`separate`", f"{_MODES}separate"),
    Feature("`fully_async`", f"{_MODES}fully_async", "trainer/test_settings.py::test_fully_async_is_refused_*"),
    Feature("`like=0.6.1`", "testing/test_parity.py::test_like_*[0.6.1]"),
    Feature("`like=0.9.1`", "testing/test_parity.py::test_like_*[0.9.1]"),
    Feature("Reward contract", "algorithms/test_reward_contract.py::*"),
    Feature("Own algorithm", "algorithms/test_whole_algorithm.py::test_it_takes_*"),
    Feature("`sft`", "trainer/test_supervised.py::test_it_trains_*"),
    Feature("`evaluate`", "trainer/test_evaluation.py::test_each_response_*"),
    Feature("`export`", "exporting/test_trained.py::test_an_export_gives_*"),
    Feature("`tool`", "agent_loop/test_tools_in_jobs.py::test_a_rollout_calls_tools_*"),
    Feature("`examples/sft_to_export.py`", "trainer/test_whole_way.py::test_the_example_*"),
    Feature("Pictures", "engines/test_vision.py::test_pictures_reach_*", session="pictures"),
    Feature("MoE", "engines/test_moe.py::test_the_experts_are_served_*"),
    Feature("Pinning", "cluster/test_pinning.py::test_actors_land_*"),
    Feature("Time-slicing", "adapters/timeslice/test_two_jobs.py::test_two_jobs_*"),
    Feature("WPI, embedded driver", "adapters/wpi/test_training.py::test_separate"),
    Feature("Ray Client", "cluster/test_ray_client.py::*"),
    Feature("Ulysses", "workers/test_parallel.py::test_ulysses_*"),
    Feature("Pipeline parallel", "workers/test_parallel.py::*_two_stages_*"),
    Feature("SGLang, stand-in engine", "engines/test_sglang.py::test_each_mode[*"),
    Feature("vLLM: FSDP2, `colocated`", f"{_VLLM}a_shared_*[fsdp2-colocated]"),
    Feature("vLLM: `separate`", f"{_VLLM}a_shared_*-separate]"),
    Feature("vLLM: `fully_async`", f"{_VLLM}a_shared_*-fully_async]", _NO_ASYNC),
    Feature("vLLM: FSDP1, resuming", f"{_VLLM}save_and_resume[fsdp]"),
    Feature("vLLM: Megatron, critic", f"{_VLLM}a_critic[*-megatron]"),
    Feature("vLLM: `Rollout`, `Workers`", "engines/test_own_loop.py::test_megatrons_critic_*"),
    Feature("vLLM: tensor parallel", f"{_VLLM}tensor_parallel[*"),
    Feature("vLLM: LoRA", f"{_VLLM}lora[*"),
    Feature("vLLM: reward model", f"{_VLLM}a_reward_model_*[colocated]"),
    Feature("vLLM: WPI", f"{_VLLM}wpi"),
    Feature("vLLM: `run --keep`", "kept_verl/test_jobs.py::test_a_projects_subclass_*", _NO_KEEP),
    Feature("GPU: WPI", "adapters/wpi/test_cuda.py::*", session="gpu"),
    Feature("GPU: `Workers`", "gpu/*::test_workers_*[cuda-*", session="gpu"),
    Feature("GPU: `examples/real.py`", "gpu/*::test_the_real_job_*", session="gpu"),
)
