"""What verl and transformers expect of a project's code, where no name or signature shows the change."""

import pytest

from verl_compat.catalog.decisions import GONE_METHODS, GONE_NAMES

LOSS = """
from verl.trainer.ppo import core_algos

@core_algos.register_policy_loss("a")
def loss(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config{more}):
    def inner():
        return 1, 2, 3
    return {result}
"""
WORKER = """
from verl.single_controller.base import Worker

class Sender(Worker):
    @register(dispatch_mode=MODE)
    def update_weights(self, {parameters}): ...
"""
TRAINER = """
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

class Loop(RayPPOTrainer):
    def fit(self):
        for rows in self.train_dataloader:
            batch = DataProto.from_single_dict(rows)
            {first}
            batch = batch.union(self.async_rollout_manager.generate_sequences(batch))
            batch.batch["attention_mask"]
            {last}
"""


@pytest.mark.parametrize(
    ("more", "result", "expected"),
    [
        (", **others", "a, b, c, d", [(7, "broken-contract", "0.6.1 to 0.9.1")]),
        (", rollout_is_weights=None", "a, {}", [(7, "broken-contract", "0.6.0")]),
        (", **others", "either(a)", []),
        ("", "either(a)", [(4, "override-arguments", "0.6.0 to 0.9.1")]),
    ],
)
def test_a_registered_policy_loss(project, more, result, expected):
    assert project.check("a.py", LOSS.format(more=more, result=result)) == expected


def test_a_reward_manager_in_the_old_registry(project):
    code = "from verl.workers.reward_manager import register\n@register('a')\nclass Scores: ..."
    assert project.check("a.py", code) == [(2, "broken-contract", "0.7.0 to 0.9.1")]
    assert project.check("a.py", f"{code}\nget_reward_manager_cls('a')") == []


@pytest.mark.parametrize(
    ("parameters", "releases"),
    [("global_steps=None", "0.8.0 to 0.9.1"), ("global_steps=None, mode='auto'", None), ("my, own", None)],
)
def test_a_workers_method_that_verl_calls_by_name(project, parameters, releases):
    expected = [(5, "override-arguments", releases)] if releases else []
    assert project.check("a.py", WORKER.format(parameters=parameters)) == expected


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("pass", "self.actor_rollout_wg.update_actor(x)", [(8, "broken-contract", "0.7.1 to 0.9.1")]),
        ("pass", "self.actor_rollout_wg.update_actor(x), self.actor_rollout_wg.update_weights()", []),
        ("batch.pop(batch_keys=['input_ids', 'mine'])", "pass", [(7, "broken-contract", "0.7.0 to 0.9.1")]),
        ("keys = ['raw_prompt_ids']; batch.pop([], keys)", "pass", [(7, "broken-contract", "0.7.0 to 0.9.1")]),
        ("batch.batch['position_ids']", "pass", [(7, "broken-contract", "0.7.0 to 0.9.1")]),
        ("batch.pop(non_tensor_batch_keys=['raw_prompt'])", "pass", []),
    ],
)
def test_a_loop_that_the_project_has_written_out(project, first, last, expected):
    found = project.check("a.py", TRAINER.format(first=first, last=last), "--select", "broken-contract")
    assert found == expected


@pytest.mark.parametrize(
    "read",
    [
        "config.reward_model.enable",
        "cfg.reward_model.get('reward_manager', 'naive')",
        "config.get('custom_reward_function').path",
    ],
)
def test_an_old_reward_key_holds_none(project, read):
    assert project.check("a.py", f"import verl\n{read}") == [(2, "config-read", "0.7.1 to 0.9.1")]
    both = f"import verl\nconfig.reward.num_workers if 'reward' in config else {read}"
    assert project.check("a.py", both) == []


@pytest.mark.parametrize(
    ("code", "is_found"),
    [
        ("from transformers import AutoModelForVision2Seq", True),
        ("import transformers; transformers.HybridCache", True),
        ("self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)", True),
        ("tokenizer.apply_chat_template(messages, tokenize=True, **more)", True),
        ("import transformers; model.config.rope_theta", True),
        ("import transformers; tokenizer.batch_encode_plus(texts)", True),
        ("tokenizer.apply_chat_template(messages, tokenize=False)", False),
        ("tokenizer.apply_chat_template(messages, return_dict=False)", False),
        ("processor.apply_chat_template(messages)", False),
        ("with suppress(ImportError): from transformers import AutoModelForVision2Seq", False),
        ("if transformers.__version__ < '5': from transformers import AutoModelForVision2Seq", False),
    ],
)
def test_uses_of_transformers_4(project, code, is_found):
    assert project.check("a.py", code) == [(1, "transformers", "0.9.0 to 0.9.1")] * is_found


@pytest.mark.verl
@pytest.mark.sampled("0.6.1", "0.9.1")
def test_the_installed_transformers_agrees(tmp_path):
    import transformers

    from verl_compat.testing.model import write_model

    write_model(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    seen = {
        **{name: hasattr(transformers, name) for name in GONE_NAMES},
        **{name: hasattr(tokenizer, name) for name in GONE_METHODS},
        "rope_theta": hasattr(transformers.Qwen2Config(), "rope_theta"),
        "ids": isinstance(tokenizer.apply_chat_template([{"role": "user", "content": "a"}]), list),
    }
    assert seen == dict.fromkeys(seen, transformers.__version__.startswith("4."))
    assert all(hasattr(transformers, name) for name in GONE_NAMES.values())


@pytest.mark.parametrize(
    ("code", "releases"),
    [
        ("PAIRS = [({}, 'mine.mode')]", "0.6.0 to 0.6.1, 0.9.1"),
        ("import verl\nif verl.__version__ != '0.9.1':\n    select(config, {})", "0.6.0 to 0.6.1"),
        ("from verl_compat.config import build\nbuild({{{}: 'R2'}})", None),
    ],
)
def test_a_key_in_a_string(project, code, releases):
    found = project.check("a.py", code.format("'actor_rollout_ref.actor.router_replay.mode'"))
    assert [row[1:] for row in found] == [("named-key", releases)] * bool(releases)


@pytest.mark.parametrize(
    ("more", "result", "releases"),
    [
        ("", "1", "0.7.0 to 0.9.1"),
        (", agent_data: AgentData", "1", "0.6.0 to 0.6.1"),
        (", **kwargs", "kwargs['agent_data']", "0.6.0 to 0.6.1"),
        (", agent_data: AgentData | None = None", "f(agent_data)", None),
        (", **kwargs", "kwargs.get('agent_data')", None),
    ],
)
def test_a_tool_and_agent_data(project, more, result, releases):
    code = "from verl.tools.base_tool import BaseTool\nclass Mine(BaseTool):\n"
    code += f"    async def execute(self, instance_id, parameters{more}):\n        return {result}\n"
    assert project.check("a.py", code) == [(3, "override-arguments", releases)] * bool(releases)
