"""Calls, subclasses, and things that keep their name but not their meaning."""

import pytest

TRAINER = "from verl.trainer.ppo.ray_trainer import RayPPOTrainer\n"
SEPARATE = "from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer\n"
MANAGER = "from verl.experimental.agent_loop import AgentLoopManager\n"
ROLES = "from verl.experimental.separation.utils import create_resource_pool_manager, create_role_worker_mapping\n"
WORKER = "from verl.workers.engine_workers import ActorRolloutRefWorker\n"
SINCE_071, SINCE_080 = "0.7.1 to 0.9.1", "0.8.0 to 0.9.1"


@pytest.mark.parametrize(
    ("code", "rule", "releases", "words"),
    [
        (TRAINER + "RayPPOTrainer(c, t, m, p, reward_fn=f)", "call-arguments", SINCE_071, "custom_reward_function"),
        (
            TRAINER + "RayPPOTrainer(*arguments, val_reward_fn=f, **more)",
            "call-arguments",
            SINCE_071,
            "`val_reward_fn`",
        ),
        (
            TRAINER + "class Mine(RayPPOTrainer):\n def __init__(self, **k):\n  super().__init__(reward_fn=f, **k)",
            "call-arguments",
            SINCE_071,
            "takes no `reward_fn`",
        ),
        (TRAINER + "RayPPOTrainer(c, t, m, p, group, processor, f)", "shifted-argument", SINCE_071, "`train_dataset`"),
        (
            TRAINER + "RayPPOTrainer(c, t, m, p, group, processor, train_dataset)",
            "shifted-argument",
            "0.6.0 to 0.7.0",
            "is `reward_fn`, not `train_dataset`",
        ),
        ("from verl.trainer.main_ppo import run_ppo\nrun_ppo(c)", "call-arguments", "0.9.0 to 0.9.1", "needs `task_r"),
        (
            "from verl.trainer.config import AlgoConfig\nAlgoConfig(rollout_is=True)",
            "call-arguments",
            "0.6.1 to 0.9.1",
            "takes no `rollout_is`",
        ),
        (
            TRAINER + "class Mine(RayPPOTrainer):\n def fit(self):\n  self.val_reward_fn(batch)",
            "missing-member",
            SINCE_071,
            "val_reward_fn",
        ),
        (MANAGER + "def f(manager: AgentLoopManager):\n manager.wake_up()", "missing-member", SINCE_071, "Rollout"),
        (
            "from verl.experimental.agent_loop.agent_loop import AgentLoopBase\n"
            "class Mine(AgentLoopBase):\n @classmethod\n def init_class(cls, config, **k): ...",
            "uncalled-override",
            "0.7.0 to 0.9.1",
            "setup()",
        ),
        (
            "from verl.utils.dataset.rl_dataset import RLHFDataset\nclass Mine(RLHFDataset): ...",
            "changed-contract",
            "0.7.0 to 0.9.1",
            "input_ids",
        ),
        (
            "from verl.trainer.ppo.utils import need_reference_policy\nneed_reference_policy(self.role_worker_mapping)",
            "changed-contract",
            SINCE_071,
            "takes the config",
        ),
        (
            "from verl.trainer.ppo.utils import need_reference_policy\nneed_reference_policy(self.config)",
            "changed-contract",
            "0.6.0 to 0.7.0",
            "takes the role mapping",
        ),
        (
            "import verl\nself.actor_wg.compute_log_prob(data).batch",
            "changed-contract",
            SINCE_080,
            "verl_compat.Workers",
        ),
        ("import verl\nself.rollout_wg.generate_sequences(data)", "missing-member", SINCE_080, "verl_compat.Rollout"),
    ],
)
def test_reports(project, code, rule, releases, words):
    assert project.check("a.py", code) == [(code.count("\n") + 1, rule, releases)]
    assert words in project.findings()[0]["message"]


@pytest.mark.parametrize(
    ("code", "rule", "releases", "words"),
    [
        (ROLES + "create_role_worker_mapping(config)", "changed-contract", "0.7.1", "use_legacy_worker_impl=disable"),
        (
            ROLES + "create_resource_pool_manager(c, [Role.Rollout])",
            "changed-contract",
            SINCE_071,
            "verl_compat.create_",
        ),
        (
            "from verl_compat import create_role_worker_mapping\nclass A:\n def f(self):\n"
            "  self.roles, _ = create_role_worker_mapping(c)\n def g(self):\n  self.roles[Role.Rollout]",
            "changed-contract",
            SINCE_071,
            "verl_compat.Rollout",
        ),
        (
            "from verl.utils.net_utils import get_free_port\nport, holder = get_free_port(address)",
            "changed-contract",
            SINCE_071,
            "with_alive_sock=True",
        ),
        (
            SEPARATE + "class Mine(SeparateRayPPOTrainer):\n def fit(self):\n  self._log_rollout(batch)",
            "missing-member",
            SINCE_071,
            "_fit_dump_data",
        ),
        (
            SEPARATE + "class Mine(SeparateRayPPOTrainer):\n def fit(self):\n  self._never_written()",
            "missing-member",
            SINCE_071,
            "_never_written",
        ),
        (
            SEPARATE + "class Mine(SeparateRayPPOTrainer):\n def _post_generate_batch(self, batch): ...",
            "uncalled-override",
            SINCE_071,
            "_fit_",
        ),
        (
            SEPARATE + "class Mine(SeparateRayPPOTrainer):\n def __init__(self, config): self.config = config",
            "skipped-constructor",
            SINCE_071,
            "checkpoint_manager",
        ),
        ("import verl\nself.actor_wg.sync_rollout_weights(name)", "missing-member", SINCE_071, "Rollout.sync_weights"),
        (
            MANAGER
            + "class A:\n async def start(self):\n  self.manager = await AgentLoopManager.create(config=c, **k)\n"
            " def addresses(self):\n  return self.manager.server_addresses",
            "missing-member",
            SINCE_080,
            ".addresses",
        ),
        (
            MANAGER + "AgentLoopManager.create(config=c, worker_group=g)",
            "call-arguments",
            SINCE_080,
            "verl_compat.Rollout.create",
        ),
        (
            WORKER + "class Mine(ActorRolloutRefWorker):\n async def update_weights(self, global_steps=None): ...",
            "override-arguments",
            SINCE_080,
            "`mode`",
        ),
    ],
)
def test_what_a_port_of_a_fully_async_trainer_runs_into(project, code, rule, releases, words):
    assert project.check("a.py", code, "--verl", ">=0.7.1") == [(code.count("\n") + 1, rule, releases)]
    assert words in project.findings("--verl", ">=0.7.1")[0]["message"]


def test_an_attribute_is_followed_into_a_method_above_the_one_that_stores_it(project):
    code = MANAGER + "class A:\n def f(self):\n  self.m.wake_up()\n def g(self):\n  self.m = AgentLoopManager(**k)"
    assert project.check("a.py", code) == [(4, "missing-member", SINCE_071)]


@pytest.mark.parametrize("use", ["class Mine(TaskRunner): ...", "ray.remote(TaskRunner)", "TaskRunner()"])
def test_an_actor_class_is_not_a_plain_class(project, use):
    code = f"from verl.trainer.main_ppo import TaskRunner\n{use}"
    assert project.check("a.py", code, "--verl", "<0.9,>=0.6") == [(2, "ray-actor", "0.6.0")]


def test_a_plain_class_is_not_an_actor_class(project):
    code = "from verl.trainer.main_ppo import TaskRunner\nTaskRunner.remote()"
    assert project.check("a.py", code, "--verl", "<0.9,>=0.6") == [(2, "ray-actor", "0.6.1 to 0.8.0")]


@pytest.mark.parametrize(
    "code",
    [
        TRAINER + "RayPPOTrainer(config, tokenizer, mapping, pools, processor=p)",
        TRAINER + "RayPPOTrainer(**arguments)",
        TRAINER + "class Mine(RayPPOTrainer):\n def f(self):\n  self.reward_fn = g\n def g(self):\n  self.reward_fn()",
        TRAINER + "class Mine(RayPPOTrainer):\n def __init__(self, **k):\n  RayPPOTrainer.__init__(self, **k)",
        TRAINER + "class Mine(Mixin, RayPPOTrainer):\n def f(self):\n  self.from_the_mixin()",
        TRAINER + "class Mine(RayPPOTrainer):\n def f(self):\n  self.step()\nclass Sub(Mine):\n def step(self): ...",
        TRAINER + "class Mine(RayPPOTrainer):\n def _validate(self, *args, **kwargs): ...",
        TRAINER + "@ray.remote\nclass Mine(RayPPOTrainer): ...\nMine.options(name='a').remote()",
        "from verl.trainer.main_ppo import main\nmain()",
        "from verl.utils.model import CausalLMOutputForPPO\nCausalLMOutputForPPO(logits=x)",
        "from verl.workers.engine import BaseEngine\ndef f(e: BaseEngine): e.get_per_tensor_param(layered_summon=1)",
        "from verl.workers.config import RolloutConfig\ndef f(config: RolloutConfig): config.skip_rollout",
        "from verl_compat import get_free_port\nport, _ = get_free_port(a)\nport, s = get_free_port(a, True)",
        "import verl\nclass W:\n @register(mode)\n def sync_rollout_weights(self): ...\nwg.sync_rollout_weights()",
        "import verl\nactor_wg.my_own_method(); actor_wg.init_model()",
    ],
)
def test_is_silent(project, code):
    assert project.check("a.py", code) == []


def test_an_override_that_the_project_itself_calls_may_have_its_own_parameters(project):
    code = WORKER + "class Mine(ActorRolloutRefWorker):\n def save_checkpoint(self, folder): ..."
    assert project.check("a.py", code, "--verl", "0.9.1") == [(3, "override-arguments", "0.9.1")]
    project.write("loop.py", "group.save_checkpoint(folder)")
    assert project.check("a.py", code, "--verl", "0.9.1") == []


def test_a_changed_contract_matters_only_to_code_from_before_the_change(project):
    code = "from verl.utils.dataset.rl_dataset import RLHFDataset\nRLHFDataset(**k)"
    assert project.check("a.py", code, "--verl", "0.9.1") == []
    project.write("requirements.txt", "verl==0.6.1")
    assert project.check("a.py", code, "--verl", "0.9.1") == [(2, "changed-contract", "0.9.1")]
