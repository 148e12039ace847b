"""Guarded code is judged only on the releases where it runs."""

import pytest

OLD = "from verl.workers.fsdp_workers import CriticWorker"  # up to 0.7.1
NEW = "from verl.workers.rollout.llm_server import LLMServerClient"  # from 0.8.0
NOWHERE = "import verl.nowhere"
HEAD = "import verl, verl_compat\nfrom verl.workers import rollout\n"


@pytest.mark.parametrize(
    "test",
    [
        "Version(verl.__version__) >= Version('0.8')",
        "version.parse(importlib.metadata.version('verl')) > version.parse('0.7.1')",
        "not parse_version(getattr(verl, '__version__', '0')) < parse_version('0.8.0')",
        "verl_compat.detect().version >= Version('0.8.0')",
        "verl_compat.detect().version.release[:2] >= (0, 8)",
        "verl_compat.detect().release in ('0.8.0', '0.9.0', '0.9.1')",
        "tuple(map(int, verl.__version__.split('.')[:2])) >= (0, 8)",
        "verl.__version__.startswith(('0.8', '0.9'))",
        "Version(verl.__version__).minor > 7",
        "verl_compat.has('llm_server')",
        "not verl_compat.has('verl.workers.fsdp_workers')",
        "verl_compat.has('llm_server') or verl_compat.has('v1_trainer')",
        "importlib.util.find_spec('verl.workers.rollout.llm_server') is not None",
        "hasattr(rollout, 'llm_server')",
        "getattr(rollout, 'llm_server', None) is not None",
    ],
)
def test_each_branch_is_judged_on_its_own_side(project, test):
    code = f"{HEAD}if {test}:\n    {NEW}\n    {NOWHERE}\nelse:\n    {OLD}\n    {NOWHERE}\n"
    assert project.check("a.py", code) == [
        (5, "missing-module", "0.8.0 to 0.9.1"),
        (8, "missing-module", "0.6.0 to 0.7.1"),
    ]


@pytest.mark.parametrize(
    "code",
    [
        f"try:\n    {OLD}\nexcept ImportError:\n    {NEW}\nelse:\n    pass\n"
        f"if not verl_compat.has('llm_server'):\n    {NOWHERE}",
        f"try:\n    {NEW}\nexcept (ModuleNotFoundError, OSError):\n    {NOWHERE}",
        f"try:\n    {OLD}\nexcept Exception:\n    pass\nelse:\n    {NOWHERE}",
        f"try:\n    {OLD}\n    HAS = True\nexcept ImportError:\n    HAS = False\n"
        f"def f():\n    if HAS:\n        {NOWHERE}",
        f"HAS = False\ntry:\n    {OLD}\n    HAS = True\nexcept ImportError:\n    pass\n"
        f"if HAS and other:\n    {NOWHERE}",
        f"try:\n    {OLD}\nexcept ImportError:\n    CriticWorker = None\nif CriticWorker is not None:\n    {NOWHERE}",
        f"LIMIT = Version('0.8')\nIS_OLD = Version(verl.__version__) < LIMIT\n"
        f"def f():\n    if IS_OLD:\n        {NOWHERE}",
        f"def f():\n    if verl_compat.has('llm_server'):\n        return\n    {NOWHERE}",
        f"def f():\n    assert verl_compat.has('legacy_workers')\n    {NOWHERE}",
        f"verl_compat.require('legacy_workers')\n{NOWHERE}",
        f"pytest.importorskip('verl.workers.fsdp_workers')\n{NOWHERE}",
        f"@pytest.mark.skipif(verl_compat.has('llm_server'), reason='')\ndef test():\n    {NOWHERE}",
        f"def old():\n    {NOWHERE}\ndef f():\n    return old() if verl_compat.has('legacy_workers') else 1",
        f"class A:\n    def _old(self):\n        {NOWHERE}\n    def f(self):\n"
        "        if verl_compat.has('legacy_workers'):\n            self._old()",
        "def is_old():\n    try:\n        import verl\n        found = verl.__version__\n    except ImportError:\n"
        f"        return False\n    return parse(found) < parse('0.8.0')\n"
        f"def f():\n    if is_old():\n        {NOWHERE}",
    ],
)
def test_the_guard_leaves_only_the_older_releases(project, code):
    line = (HEAD + code).partition(NOWHERE)[0].count("\n") + 1
    assert project.check("a.py", HEAD + code) == [(line, "missing-module", "0.6.0 to 0.7.1")]


@pytest.mark.parametrize(
    "code",
    [
        f"if TYPE_CHECKING:\n    {OLD}\ndef f(worker: CriticWorker): ...",
        f"with contextlib.suppress(ImportError):\n    {OLD}",
        f"with pytest.raises(ImportError):\n    {NOWHERE}",
        f"if config.trainer.get('use_legacy_worker_impl', 'disable') != 'disable':\n    {OLD}",
        f"if config.trainer.get('use_v1', False):\n    {NEW}",
        "if newer_than(verl.__version__, 'eight'):\n    print('new')",
        "'''Start it with python -m verl.trainer.main_ppo.'''",
        "importlib.import_module(name)",
        "from verl.trainer.main_ppo import run_ppo\ntry:\n    run_ppo(c, runner)\nexcept TypeError:\n    run_ppo(c)",
        "if hasattr(config.critic, 'fsdp'):\n    config.critic.fsdp.param_offload",
        "if 'reward' in config:\n    config.reward.num_workers",
        "if config.critic.model.get('fsdp_config'):\n    config.critic.model.fsdp_config.fsdp_size",
        "if hasattr(self.actor_wg, 'generate_sequences'):\n    self.actor_wg.generate_sequences(batch)",
    ],
)
def test_nothing_breaks(project, code):
    assert project.check("a.py", HEAD + code) == []


@pytest.mark.parametrize(
    "code",
    [
        f"try:\n    {OLD}\nexcept ImportError:\n    raise RuntimeError('install verl')",
        f"try:\n    {OLD}\nexcept KeyError:\n    pass",
        f"try:\n    def f():\n        {OLD}\nexcept ImportError:\n    pass",
        f"try:\n    import flash_attn\nexcept ImportError:\n    {OLD}",
        f"impl = config.trainer.get('use_legacy_worker_impl', 'auto')\nif impl in ['auto', 'enable']:\n    {OLD}",
        f"if config.trainer.get('use_legacy_worker_impl', 'Auto').lower() != 'disable':\n    {OLD}",
        f"if config.trainer.get('use_legacy_worker_impl', default=FALLBACK):\n    {OLD}",
        f"if is_old(getattr(config.trainer, 'use_legacy_worker_impl', 'auto')):\n    {OLD}",
        "NAME = 'verl.workers.fsdp_workers'\nimportlib.import_module(NAME)",
        f"if config.use_old:\n    {OLD}",
        f"DEBUG = False\nif DEBUG:\n    {OLD}",
        f"if verl_compat.has('llm_server') or other:\n    {OLD}",
        f"if newer_than(verl.__version__):\n    pass\n{OLD}",
        f"def f():\n    {OLD}\nif verl_compat.has('legacy_workers'):\n    f()\nf()",
    ],
)
def test_what_is_no_guard(project, code):
    assert [found[1:] for found in project.check("a.py", HEAD + code)] == [("missing-module", "0.8.0 to 0.9.1")]


def test_a_missing_name_is_not_caught_as_a_missing_module(project):
    code = "try:\n    from verl.trainer.main_ppo import TaskRunner\nexcept ModuleNotFoundError:\n    pass"
    assert project.check("a.py", code) == [(2, "missing-name", "0.9.0 to 0.9.1")]


def test_a_name_means_on_each_release_what_its_import_gave_there(project):
    code = """
        try:
            from verl.trainer.main_ppo import TaskRunner
        except ImportError:
            from verl.trainer.main_ppo_v0 import TaskRunner
        class Mine(TaskRunner): ...
    """
    assert sorted(project.check("a.py", code)) == [(5, "ray-actor", "0.6.0"), (5, "ray-actor", "0.9.0 to 0.9.1")]


@pytest.mark.parametrize(
    "code",
    [
        f"if newer_than(verl.__version__, 'eight'):\n    {NEW}\nelse:\n    {OLD}",
        f"major, minor = verl.__version__.split('.')[:2]\nif int(minor) > 7:\n    {NEW}",
        f"if tuple(int(part) for part in verl.__version__.split('.')) > (0, 8):\n    {NEW}",
        "from verl.trainer.main_ppo import run_ppo\n"
        "if 'task_runner_class' in inspect.signature(run_ppo).parameters:\n    run_ppo(c, runner)",
        "importlib.import_module(f'verl.workers.{kind}_workers')",
        "__import__('verl.' + name)",
        "for name in ['verl.a', 'verl.b']:\n    importlib.import_module(name)",
        "subprocess.run([sys.executable, '-m', 'verl.trainer.main_ppo', 'data.seed=1'])",
        "command = f'python -m verl.trainer.main_ppo {overrides}'",
    ],
)
def test_what_is_not_understood_is_listed(project, code):
    assert [found[1:] for found in project.check("a.py", HEAD + code)] == [("unchecked", "")]
    assert "Supports" not in project.run("check").stdout
