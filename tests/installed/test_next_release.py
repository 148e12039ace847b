"""A pretend 0.10: the 0.9.1 wheel, less all that it marks as deprecated."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import verl_compat

pytestmark = pytest.mark.sampled("0.9.1")

REMOVED = [
    "trainer/main_ppo_v0.py",
    "trainer/config/ppo_megatron_trainer.yaml",
    "trainer/config/legacy_reward_impl.yaml",
    "trainer/ppo/v1/trainer_separate_async.py",  # it imports `separation`
    "experimental/separation",
    "experimental/fully_async_policy",
    "experimental/one_step_off_policy",
]
#: The lines that name what was removed.
EDITS = {
    "trainer/config/ppo_trainer.yaml": r"- legacy_reward_impl|use_v1:",
    "trainer/ppo/v1/__init__.py": "PPOTrainerSeparateAsync",
}
GONE = {"FullyAsyncRayPPOTrainer", "RayPPOTrainer", "SeparateRayPPOTrainer", "TaskRunner", "create_role_worker_mapping"}

NAMES = """
import json, warnings
import verl_compat
from verl_compat.catalog.stable_names import OWN_NAMES, STABLE_NAMES
from verl_compat.config import build

def failure(call):
    try:
        call()
    except verl_compat.UnavailableError as error:
        return str(error)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", verl_compat.VerlCompatWarning)
    has = {name: verl_compat.has(name) for name in (*STABLE_NAMES, *OWN_NAMES)}
    failures = {name: failure(lambda: getattr(verl_compat, name)) for name in has}
    job = ["actor_rollout_ref.rollout.name=vllm"]
    refusals = [
        failure(lambda: verl_compat.run(build(None, job).config, mode="separate")),
        failure(lambda: verl_compat.run(build(None, job).config, mode="fully_async")),
        failure(lambda: verl_compat.run(build(None, [*job, "algorithm.adv_estimator=remax"]).config)),
    ]
    old = build({"reward_model": {"reward_manager": "dapo"}}, source="0.6.1", config_name="ppo_megatron_trainer").config
ours = [str(warning.message) for warning in caught if warning.category is verl_compat.VerlCompatWarning]
translated = [old.reward.reward_manager.name, old.actor_rollout_ref.actor.strategy]
print(json.dumps([has, failures, refusals, ours, translated]))
"""

TRAINING = """
import json, sys
import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job, tiny_prompts

with cpu_cluster(gpus=1):
    config = tiny_job(sys.argv[1], "trainer.total_training_steps=1", "actor_rollout_ref.actor.use_kl_loss=true")
    with verl_compat.init_agent_loop_manager(config) as rollout:
        batch, workers = rollout.generate_sequences(tiny_prompts(config, 16)), rollout.workers
        batch = batch.union(workers.log_probs(batch)).union(workers.ref_log_probs(batch))
        batch.batch["advantages"] = batch.batch["response_mask"].float()
        own_loop = workers.update_actor(batch)
        rollout.sync_weights(1)
    metrics = verl_compat.run(config)
print(json.dumps([str(verl_compat.detect().version), own_loop["actor/grad_norm"], metrics["actor/grad_norm"]]))
"""


@pytest.fixture(scope="module")
def on_next_release(tmp_path_factory):
    if verl_compat.detect().release != "0.9.1":
        pytest.skip("the pretend release is made from the 0.9.1 wheel")
    root = tmp_path_factory.mktemp("next")
    verl = shutil.copytree(verl_compat.detect().path, root / "verl")
    (verl / "version/version").write_text("0.10.0")
    for path in (verl / name for name in REMOVED):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name, pattern in EDITS.items():
        (verl / name).write_text(re.sub(rf".*({pattern}).*\n", "", (verl / name).read_text("utf-8")), "utf-8")
    for file in verl.rglob("*.py"):
        if "@deprecated" in (text := file.read_text("utf-8")) or "load_extern_type" in text:
            tree = ast.parse(text)
            tree.body = [node for node in tree.body if not is_deprecated(node)]
            # verl itself still calls one of those.
            file.write_text(ast.unparse(tree).replace("load_extern_type", "load_extern_object"), "utf-8")

    def run(script, *arguments):
        path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-5000:]
        answer = next(line for line in reversed(done.stdout.splitlines()) if line.startswith(("[{", '["')))
        return json.loads(answer), done.stdout + done.stderr

    return run


def is_deprecated(node):
    return any(ast.unparse(mark).startswith("deprecated(") for mark in getattr(node, "decorator_list", ()))


@pytest.mark.verl
def test_has_is_true_exactly_for_the_names_that_work(on_next_release):
    (has, failures, refusals, warned, translated), _ = on_next_release(NAMES)

    assert {name for name, present in has.items() if not present} == GONE
    assert {name for name, message in failures.items() if message} == GONE
    assert all(f"verl 0.10.0 has no {name}. It is in 0.6.0 to 0.9.1" in failures[name] for name in GONE)
    for message, missing in zip(refusals, ["SeparateRayPPOTrainer", "fully async", "RayPPOTrainer"], strict=True):
        assert missing in message
    assert len(warned) == 1 and "0.10.0 is newer than" in warned[0]
    assert translated == ["dapo", "megatron"]


@pytest.mark.cluster
@pytest.mark.full
def test_workers_rollout_and_run_train(on_next_release, shared_cluster, tmp_path):
    shared_cluster.stop()

    (version, own_loop, by_run), output = on_next_release(TRAINING, tmp_path)

    assert version == "0.10.0"
    assert own_loop > 0 and by_run > 0
    assert output.count("0.10.0 is newer than") == 1
