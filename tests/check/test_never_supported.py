"""What was not read, or cannot work, is never called supported; and what is fine stays quiet."""

import json

import pytest

from verl_compat.catalog import span
from verl_compat.catalog.decisions import JOB_FAULTS

JOB = "python -m verl.trainer.main_ppo actor_rollout_ref.rollout.name=vllm"
OLD = "critic.model.fsdp_config.param_offload=True"
GONE = "from verl.workers.fsdp_workers import CriticWorker"
GIT = "git+https://example.com/team/verl.git"
VLLM = "+actor_rollout_ref.rollout.engine_kwargs.vllm"


def notebook(*cells, output=""):
    rows = [{"cell_type": kind, "source": code, "outputs": [{"text": output}]} for kind, code in cells]
    return json.dumps({"cells": rows, "nbformat": 4}, indent=1)


def guarded(handler, use):
    return f"try:\n    {GONE}\n    FOUND = True\nexcept ImportError:\n    {handler}\n{use}\n"


def trainer(keeps, calls):
    return f"class T:\n    def fit(self):\n        {calls}\n    def start(self, all_wg):\n        {keeps}\n"


def rules(project, name, content, *arguments):
    project.has_whole_jobs = True
    project.write("fine.py", "from verl import DataProto\n")
    project.write(name, content)
    return sorted({f"{row['severity']} {row['rule']}" for row in project.findings(*arguments)})


BROKEN = {
    "notebook with an import": ("a.ipynb", notebook(("code", GONE)), "warning unchecked"),
    "notebook with a bash cell": ("a.ipynb", notebook(("code", ["%%bash\n", JOB])), "warning unchecked"),
    "notebook with pictures": ("a.ipynb", notebook(("code", GONE), output="x" * 2**21), "warning unchecked"),
    "notebook that is cut off": ("a.ipynb", notebook(("code", GONE))[:-9], "error unreadable-file"),
    "script by its directive": ("a.lsf", f"#BSUB -n 8\n{JOB} {OLD}", "error moved-key"),
    "script with a BOM": ("run.v2", f"\ufeff#!/usr/bin/env bash\r\n{JOB} {OLD}", "error moved-key"),
    "Python by its first line": ("train.cli", f"#!/usr/bin/env python3.11\n{GONE}", "error missing-module"),
    "script with no first line": ("a.zsh", f"{JOB} {OLD}", "error moved-key"),
    "template": ("job.sh.j2", f"#!/bin/bash\n{JOB} trainer.nnodes={{{{ n }}}}", "warning unchecked"),
    "Dockerfile with an ending": ("Dockerfile.train", f"CMD {JOB}", "warning unchecked"),
    "debugger's launch": (".vscode/launch.json", '{"module": "verl.trainer.main_ppo"}', "warning unchecked"),
    "overrides that are appended": ("a.py", f"def f(a):\n    a.append(f'{OLD[:-4]}{{a}}')", "warning unchecked"),
    "overrides in one string": ("a.py", "A = 'data.seed=1 actor_rollout_ref.rollout.n=2'.split()", "warning unchecked"),
    "dotted dict": ("a.py", "A = {'actor_rollout_ref.actor.grad_clip': 0.3}", "error inert-key"),
    "dict call": ("a.py", "A = dict(actor_rollout_ref=dict(rollout=dict(mode='sync')))", "error invalid-value"),
    "store": ("a.py", "def f(cfg):\n    cfg.custom_reward_function.path = 'r.py'", "error inert-key"),
    "overrides in a YAML list": ("a.yaml", "overrides:\n- actor_rollout_ref.rollout.n=2", "warning unchecked"),
    "curly quotes": ("a.sh", f"{JOB} trainer.logger=[\u2018console\u2019]", "error invalid-value"),
    "long dash": ("a.sh", f"{JOB} \u2013config-name=ppo_trainer", "error invalid-value"),
    "space after a backslash": ("a.sh", f"{JOB} \\ \n  trainer.nnodes=1\n", "error invalid-value"),
    "spaces around the sign": ("a.sh", f"{JOB} trainer.nnodes = 1", "error invalid-value"),
    "list with a space": ("a.sh", f"{JOB} trainer.logger=[console, wandb]", "error invalid-value"),
    "list with no brackets": ("a.sh", f"{JOB} data.train_files=a.parquet,b.parquet", "error invalid-value"),
    "key as a flag": ("a.sh", f"{JOB} --trainer.nnodes=1", "error invalid-value"),
    "hidden mark in a section": (
        "a.yaml",
        "\u200bactor_rollout_ref:\n  actor: {grad_clip: 1}",
        "error unreadable-file",
    ),
    "curly quotes in YAML": (
        "a.yaml",
        "actor_rollout_ref:\n  rollout:\n    name: \u201cvllm\u201d",
        "error unreadable-file",
    ),
    "CR line ends": ("a.sh", f"#!/bin/sh\r{JOB}\r", "error unreadable-file"),
    "capitals": ("a.yaml", "actor_rollout_ref:\n  rollout:\n    mode: Async", "error invalid-value"),
    "repeated key": ("a.yaml", "actor_rollout_ref:\n  rollout:\n    n: 1\n    n: 2", "error unreadable-file"),
    "doubled quotes": ("a.yaml", f"run: '{JOB} ''{OLD}'''", "error moved-key"),
    "escaped line ends": ("a.yaml", f'run: "cd work\\n{JOB} \\\n  {OLD}\\n"', "error moved-key"),
    "reward model with no engine": ("a.sh", f"{JOB} reward.reward_model.enable=True", "error missing-value"),
    "pin by commit": ("requirements.txt", f"-e {GIT}@adff7956#egg=verl", "warning unchecked"),
    "pin by branch": ("setup.py", f"setup(install_requires=['verl @ {GIT}@main'])", "warning unchecked"),
    "pin in uv's sources": ("pyproject.toml", "[tool.uv.sources]\nverl = {path = 'verl'}", "warning unchecked"),
    "pin after the catalog": ("environment.yml", "dependencies:\n- pip:\n  - verl>=1.0", "warning unchecked"),
    "pin in a folder": ("requirements/train.txt", "verl==0.5.0", "warning unchecked"),
    "submodule": (".gitmodules", '[submodule "verl"]\n\turl = https://example.com/a/verl.git', "warning unchecked"),
    "old numpy": ("pyproject.toml", "[project]\ndependencies = ['verl==0.9.1', 'numpy<2']", "error pin-conflict"),
    "old vLLM": ("requirements.txt", "verl==0.9.1\nvLLM~=0.11.0", "error pin-conflict"),
    "gone option with a dict": ("a.sh", f"{JOB} {VLLM}.rope_scaling.factor=4", "error invalid-value"),
    "gone option with dashes": ("a.sh", f"{JOB} {VLLM}.swap-space=4", "error invalid-value"),
    "no mbridge in YAML": (
        "a.yaml",
        "actor_rollout_ref:\n  actor:\n    megatron: {use_mbridge: false}",
        "error invalid-value",
    ),
    "flag, then raise": ("a.py", guarded("FOUND = False", "if not FOUND:\n    raise OSError"), "error missing-module"),
    "flag, then assert": ("a.py", guarded("FOUND = False", "assert FOUND"), "error missing-module"),
    "pass, then call": ("a.py", guarded("pass", "CriticWorker()"), "error missing-module"),
    "None as a base": ("a.py", guarded("CriticWorker = None", "class A(CriticWorker): ..."), "error missing-module"),
    "None's attribute": ("a.py", guarded("CriticWorker = None", "CriticWorker.x"), "error missing-module"),
    "exit in the handler": ("a.py", guarded("sys.exit('no verl')", ""), "error missing-module"),
    "verl taken for absent": ("a.py", guarded("HAS_VERL = False", ""), "error missing-module"),
    "group as an attribute": (
        "a.py",
        "import verl\n" + trainer("self.rm = all_wg['rm']", "self.rm.compute_rm_score(1)"),
        "error missing-member",
    ),
    "group in a dict": (
        "a.py",
        "import verl\n" + trainer("self.by_role['rm'] = all_wg['rm']", "self.by_role[r].compute_rm_score(1)"),
        "error missing-member",
    ),
    "groups in a comprehension": (
        "a.py",
        "import verl\n" + trainer("self.wgs = all_wg", "[one.compute_rm_score(1) for one in self.wgs.values()]"),
        "error missing-member",
    ),
    "get of a null": (
        "a.py",
        "def f(config):\n    return config.data.get('gen_batch_size', 8)",
        "warning changed-meaning",
    ),
    "getattr of a null": (
        "a.py",
        "import verl\nsize = getattr(config.data, 'gen_batch_size', 8)",
        "warning changed-meaning",
    ),
    "tool's create": (
        "a.py",
        "from verl.tools.base_tool import BaseTool\nclass A(BaseTool):\n    async def create(self, id=None): ...",
        "error override-arguments",
    ),
}
FINE = {
    "notebook's prose": ("a.ipynb", notebook(("markdown", JOB), ("code", "1"), output=GONE)),
    "backup": ("a.sh.bak", f"#!/bin/bash\n{JOB} {OLD}"),
    "another language": ("a.pl", f"#!/home/josh/bin/perl\n{JOB} {OLD}"),
    "Hydra's flags": ("a.sh", f"{JOB} -m -cn ppo_trainer trainer.nnodes=1,2 '~data.shuffle' hydra/launcher=basic"),
    "quoted text": ("a.sh", f"{JOB} 'trainer.experiment_name=\"\u201ca b\u201d\"' trainer.project_name="),
    "unknown values": ("a.sh", f'{JOB} data.train_files="[$A,$B]" trainer.default_local_dir=$C/$(date +%s)'),
    "only printed": ("a.sh", "python -m verl.trainer.main_ppo --cfg job"),
    "engine in a dict": ("a.sh", "python -m verl.trainer.main_ppo 'actor_rollout_ref.rollout={name:vllm}'"),
    "one test, twice": (
        "a.sh",
        f'if [ -n "$M" ]; then A=model_engine=megatron; fi\nif [ -z "$M" ]; then B=critic.fsdp.param_offload=True; fi\n'
        f"{JOB} $A $B",
    ),
    "continued value": ("a.sh", f"A=[$PWD/a.parquet,\\\n$(pwd)/b.parquet]\nB=~/m\n{JOB} data.val_files=$A +b.c=$B"),
    "constant in a try": (
        "a.py",
        "import verl\ntry:\n    MOST = 10\n    if used > MOST:\n        verl\nexcept OSError: ...",
    ),
    "own rope_theta": (
        "a.py",
        "import verl\n@dataclass\nclass Mine:\n    rope_theta: float\ndef f(config):\n    return config.rope_theta",
    ),
    "added section": (
        "a.yaml",
        "actor_rollout_ref:\n  rollout:\n    profiler:\n      tool_config:\n        nsys:\n"
        "          {_target_: verl.utils.profiler.config.NsightToolConfig, discrete: true}",
    ),
    "quotes in a default": ("a.sh", f"A=\"${{A:-['</a>']}}\"\n{JOB} +mine.stops=$A"),
    "unused penalty": ("a.sh", f"{JOB} actor_rollout_ref.actor.kl_loss_type=k3+ {VLLM}.swap_space=null"),
    "pin by archive": ("requirements.txt", "https://example.com/a/verl/archive/refs/tags/v0.9.1.zip\nnumpy>1.26"),
    "another package's address": ("requirements.txt", "git+https://example.com/verl-project/recipes.git@main"),
    "another package of verl's": ("requirements.txt", "git+https://example.com/verl/tools.git\nverl-omni==0.1"),
    "pins for two installs": ("setup.py", "A = ['verl==0.9.1', 'numpy<2']\nB = ['numpy>=2']"),
    "an extra without verl": ("pyproject.toml", "[project.optional-dependencies]\na = ['verl']\nb = ['numpy<2']"),
    "a comparison": ("setup.py", "if ray <= 2: print('verl')"),
    "message": ("a.py", "print('Set actor_rollout_ref.rollout.n=2')"),
    "dict that fits": ("a.py", "A = {'actor_rollout_ref': {'rollout': {'n': n}}, 'mine': {'a': 1}}"),
    "tested flag": ("a.py", guarded("FOUND = False", "def f():\n    if FOUND:\n        CriticWorker")),
    "raises for one option": ("a.py", guarded("FOUND = False", "if wanted and not FOUND:\n    raise OSError")),
    "stand-in": ("a.py", guarded("class CriticWorker: ...", "CriticWorker.x")),
    "not a group": ("a.py", "import verl\n" + trainer("self.rm = Mine()", "self.rm.compute_rm_score(1)")),
    "get, then or": ("a.py", "import verl\nsize = config.data.get('gen_batch_size', 8) or 8"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_is_reported(project, case):
    name, content, finding = BROKEN[case]
    assert finding in rules(project, name, content)


@pytest.mark.parametrize("case", FINE)
def test_is_quiet(project, case):
    assert rules(project, *FINE[case], "--verl", "0.9.1") == []
    assert rules(project, *FINE[case]).count("warning unchecked") == 0


@pytest.mark.parametrize(
    ("text", "releases"),
    [
        (f"{JOB} actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_type=k1+", "0.6.0 to 0.7.1"),
        (f"{JOB} algorithm.use_kl_in_reward=True algorithm.kl_penalty=low_var_kl+", "0.6.0 to 0.7.1"),
        (f"{JOB} {VLLM}.swap_space=4", "0.9.0 to 0.9.1"),
        (f"{JOB} actor_rollout_ref.rollout.mode=async reward_model.sandbox_fusion.url=$URL", "0.6.1 to 0.7.0"),
        (f"{JOB} ++reward_model.use_reward_loop=False reward_model.sandbox_fusion.url=$URL", ""),
        (f"{JOB} actor_rollout_ref.model.lora_rank=8\npython -m verl.model_merger merge", "0.6.0 to 0.7.1"),
        (f"{JOB} actor_rollout_ref.model.lora_rank=0\npython -m verl.model_merger merge", ""),
        ("python -m verl.trainer.main_eval data.path=p", "0.7.1 to 0.9.1"),
    ],
)
def test_a_fault_of_verls_own_names_its_releases(project, text, releases):
    project.write("a.sh", text)
    found = (row for row in project.findings() if any(fault["problem"] in row["message"] for fault in JOB_FAULTS))
    assert span(release for row in found for release in row["fails_on"]) == releases


@pytest.mark.parametrize(
    ("base", "method", "subject"),
    [
        ("verl.tools.base_tool import BaseTool", "execute(self, instance_id, parameters): ...", "BaseTool.execute"),
        (
            "verl.utils.dataset.rl_dataset import RLHFDataset",
            "__getitem__(self, i): return {'multi_modal_data': i}",
            "multi_modal_data",
        ),
        (
            "verl.experimental.reward_loop.reward_manager.base import RewardManagerBase",
            "run_single(self, data): return data.meta_info['validate']",
            "meta_info",
        ),
    ],
)
def test_an_override_that_gets_other_data_than_it_expects(project, base, method, subject):
    project.write("a.py", f"from {base} as Base\nclass Mine(Base):\n    def {method}")
    assert [span(row["fails_on"]) for row in project.findings() if row["subject"].endswith(subject)] == [
        "0.7.0 to 0.9.1"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", f"verl[vllm] @ {GIT}@v0.7.1\r\n"),
        ("requirements.txt", "https://example.com/verl-0.7.1-py3-none-any.whl"),
        ("pyproject.toml", f"[tool.uv.sources]\nverl = {{git = '{GIT}', tag = 'v0.7.1'}}"),
    ],
)
def test_a_tag_declares_its_release(project, name, text):
    project.write(name, text)
    assert project.check("a.py", "import verl.nowhere") == [(1, "missing-module", "0.7.1")]


def test_requirements_that_cannot_be_read_are_named(project):
    assert rules(project, "requirements.txt", "verl==0.6.1".encode("utf-16")) == ["error unreadable-file"]


@pytest.mark.parametrize("form", ["text", "json", "github"])
def test_no_output_holds_a_secret(project, monkeypatch, form):
    secret = "madeup0123456789abc"
    monkeypatch.setenv("TOKEN", secret)
    kwargs = "custom_reward_function.reward_kwargs.key"
    files = {
        "a.sh": f"{JOB} +{kwargs}={secret} +reward.{kwargs}=x +a.b={secret}=1 trainer.nnodes={secret} {secret}",
        "b.sh": f"{JOB} model_engine={secret}$A '+a.b=https://{secret}@${{{OLD[:-5]}}}'",
        "c.sh": f"python https://{secret}@$HOST/main.py actor_rollout_ref.rollout.n=1\n{JOB} -cp s3://a:{secret}@b/c",
        "a.yaml": f"actor_rollout_ref:\n  rollout: {secret}\ncritic: {{enable: {secret}}}",
        "b.yaml": f"actor_rollout_ref:\n  key: *{secret}",
        "c.yaml": "defaults:\n- ppo_trainer\n- site: ${oc.env:TOKEN}\nactor_rollout_ref: {}",
        "a.py": f"import verl\nif mine(verl.__version__, '{secret}'):\n    verl\n__import__('verl.' + f('{secret}'))",
        "b.py": f"A = {{'actor_rollout_ref': {{'rollout': {{'n': '{secret}'}}}}}}",
        "requirements.txt": f"verl @ git+https://{secret}@example.com/verl.git",
    }
    for name, text in files.items():
        project.write(name, text)
    assert {row["path"] for row in project.findings()} == files.keys()
    assert secret not in project.run("check", "--format", form).output


@pytest.mark.parametrize(
    "script",
    [
        f"python -m recipe.mine.main actor_rollout_ref.rollout.name=vllm {OLD} data.mine=1",
        f"{JOB} --config-name=$NAME {OLD}",
        f"if false; then {JOB} {OLD}; fi",
        'K=${K:-fsdp}\nA="engine=$K engine.strategy=fsdp2"\nB="engine=$K engine.pipeline_model_parallel_size=2"\n'
        "case $K in fsdp) C=$A;; megatron) C=$B;; esac\ntorchrun -m verl.trainer.sft_trainer $C",
    ],
)
def test_no_error_about_what_was_not_seen_or_does_not_run(project, script):
    assert not [rule for rule in rules(project, "a.sh", script, "--verl", "0.9.1") if rule.startswith("error")]
