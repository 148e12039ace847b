"""Keeps the table in docs/compatibility.md, from the JUnit reports of `nox -s full` and `nox -s gpu`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from verl_compat.catalog import RELEASES
from verl_compat.catalog.releases import read_ranges
from wheels import MATRIX

RUNS = MATRIX / "runs.json"
PAGE = MATRIX.parent / "docs" / "compatibility.md"
_TABLE = re.compile(r"^\| Feature \|.*\n(?:\|.*\n)*", re.MULTILINE)


class Feature(NamedTuple):
    name: str
    #: A pattern for the start of the dotted names of the tests that prove it.
    tests: str
    device: str = "CPU"
    #: The wheels that lack what it needs. A test that passes there has shown only the refusal.
    refused_on: frozenset[str] = frozenset()


_NO_ASYNC = read_ranges("0.6.0-0.7.1")
FEATURES = (
    Feature("Stable names", "installed.test_stable_names"),
    Feature("Aliases", "aliases.test_imports"),
    Feature("Aliases in Ray workers", "aliases.test_ray"),
    Feature("`doctor`", "doctor."),
    Feature("`build`, and translated settings taking effect", "config."),
    Feature("Trinity's configs", "config.test_trinity_releases"),
    Feature("rllm's `sync_config`", "adapters.rllm.test_sync"),
    Feature("rllm trains, unedited", "adapters.rllm.test_real_rllm"),
    Feature("Trinity trains, unedited", "adapters.trinity.test_real_trinity"),
    Feature("`Rollout`, `Workers`, `AgentLoop`", "rollout.test_hybrid"),
    Feature("Standalone replicas", "rollout.test_construction.test_standalone"),
    Feature(
        "Reward model in a `Rollout`",
        "rollout.test_construction.test_a_reward_model_scores",
        refused_on=read_ranges("0.7.1"),
    ),
    Feature("`colocated`", "trainer.test_modes.test_colocated"),
    Feature("`separate`", "trainer.test_modes.test_separate"),
    Feature("`fully_async`", "trainer.test_modes.test_fully_async", refused_on=_NO_ASYNC),
    Feature("`like=0.6.1`", r"testing.test_parity.test_like.*0\.6\.1"),
    Feature("`like=0.9.1`", r"testing.test_parity.test_like.*0\.9\.1"),
    Feature("The reward contract", "algorithms.test_reward_contract"),
    Feature("Own advantage, loss, filter and data", "algorithms.test_whole_algorithm.test_it_takes"),
    Feature("Pinning", "cluster.test_pinning.test_actors_land"),
    Feature("Time-slicing, local orchestrator", "adapters.timeslice.test_two_jobs"),
    Feature("WPI, embedded driver", "adapters.wpi.test_training"),
    Feature("`run`, `Workers` and `Rollout` over Ray Client", "cluster.test_ray_client"),
    Feature("FSDP: Ulysses 2", "workers.test_parallel.test_ulysses"),
    Feature("Megatron: pipeline parallel 2", "workers.test_parallel.*two_stages"),
    Feature("WPI, CUDA memory", "adapters.wpi.test_cuda", "GPU"),
    Feature("`Workers` under FSDP, on CUDA", r"gpu\..*test_workers.*\[cuda", "GPU"),
    Feature("`examples/real.py`, on CUDA", r"gpu\..*test_the_real_job", "GPU"),
    Feature("vLLM: `colocated`", r"engines.test_run.test_a_shared.*-colocated"),
    Feature("vLLM: `separate`", r"engines.test_run.test_a_shared.*-separate"),
    Feature("vLLM: `fully_async`", r"engines.test_run.(test_a_shared.*-|test_)fully_async", refused_on=_NO_ASYNC),
    Feature("vLLM: `Workers` and `Rollout`", "engines.test_own_loop"),
    Feature("vLLM: FSDP2", r"engines\..*\[.*fsdp2"),
    Feature("vLLM: FSDP1", r"engines\..*\[.*fsdp\b"),
    Feature("vLLM: Megatron", r"engines\..*(\[.*megatron|megatrons_critic)"),
    Feature("vLLM: tensor parallel 2", "engines.test_run.test_tensor_parallel"),
    Feature("vLLM: LoRA under FSDP", "engines.test_run.*_lora"),
    Feature("vLLM: a critic", "engines.test_run.test_a_critic"),
    Feature(
        "vLLM: a reward model on its own pool", "engines.test_run.test_a_reward_model", refused_on=read_ranges("0.7.1")
    ),
    Feature("vLLM: WPI", "engines.test_run.test_wpi"),
    Feature("vLLM: save and resume", "engines.test_run.test_save_and_resume"),
    Feature("verl's SGLang servers, over a stand-in engine", "engines.test_sglang"),
)


def record(release: str, reports: Iterable[Path]) -> None:
    """A feature has run on ``release`` if one of its tests passed and none failed. Others stay as they were."""
    outcomes = {
        f"{case.get('classname')}.{case.get('name')}".removeprefix("tests."): {part.tag for part in case}
        for report in reports
        for case in ElementTree.parse(report).iter("testcase")
    }
    runs = json.loads(RUNS.read_text("utf-8"))
    ran = set(runs.get(release, ()))
    for feature in FEATURES:
        own = [tags for test, tags in outcomes.items() if re.match(feature.tests, test)]
        if release in feature.refused_on or any(tags & {"failure", "error"} for tags in own):
            ran.discard(feature.name)
        elif any("skipped" not in tags for tags in own):
            ran.add(feature.name)
    runs[release] = sorted(ran)
    RUNS.write_text(json.dumps(runs, indent=1, sort_keys=True) + "\n", "utf-8")
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8")


def with_table(page: str) -> str:
    runs = json.loads(RUNS.read_text("utf-8"))
    rows = [["Feature", *RELEASES], ["---"] * (len(RELEASES) + 1)]
    for name, _, device, refused_on in FEATURES:
        cells = {release: device for release, ran in runs.items() if name in ran} | dict.fromkeys(refused_on, "refused")
        rows.append([name, *(cells.get(release, "not run") for release in RELEASES)])
    return _TABLE.sub("".join(f"| {' | '.join(row)} |\n" for row in rows), page)
