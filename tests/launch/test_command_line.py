"""`verl-compat run`, as a real process."""

import json
import re
import signal
import subprocess
import sys

import pytest

import verl_compat
from verl_compat.config import translate_overrides
from verl_compat.launch.command_line import settings_in, translate_arguments

RUN = [sys.executable, "-m", "verl_compat", "run"]
SHOW = "import json, sys; print(json.dumps([__name__, *sys.argv[1:]]))"
OLD, NEW = "critic.model.fsdp_config.param_offload=True", "critic.fsdp.param_offload=True"


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=280)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give a SCRIPT or -m MODULE"),
        (["-m"], "Give a SCRIPT or -m MODULE"),
        (["--form", "0.6.1", "a.py"], "No such option: --form"),
        (["--from", "0.3", "a.py"], "not a known verl release"),
        (["--like", "0.5.0", "a.py"], "Set it to"),
        (["--like", "0.6.1", "a.py", "+verl_compat.like=0.8"], "disagree"),
        (["python", "a.py"], "Leave `python` out"),
        (["bash", "a.sh"], "Leave `bash` out"),
        (["a.yaml"], "neither Python nor a shell script"),
    ],
)
def test_a_wrong_call_names_its_cause(project, arguments, cause):
    project.write("a.py", SHOW)
    project.write("a.sh", "true")
    project.write("a.yaml", "a: 1")
    result = project.run("run", *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.verl
def test_only_verl_overrides_change(project):
    project.write("jobs/helper.py", SHOW)
    project.write("jobs/train.py", "import helper\n" + SHOW)
    own = ["--help", "-m", "--from", "a b;$(c)", "mine.lr=[", "--"]
    is_new = not verl_compat.has("legacy_workers")
    result = run("jobs/train.py", *own, OLD if is_new else NEW)
    assert json.loads(result.stdout.splitlines()[-1]) == ["__main__", *own, NEW if is_new else OLD]
    assert f"verl-compat: + {NEW if is_new else OLD}\n" in result.stderr


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
class TestTheJob:
    def test_stops_on_a_dropped_setting_unless_it_is_allowed(self, project, newer_keys):
        project.write("train.py", SHOW)
        dropped = "trainer.use_legacy_worker_impl=enable"
        stopped = run("-m", "train", dropped, "data.shuffle=False")
        assert (stopped.returncode, stopped.stdout) == (1, "")
        assert f"problem: {dropped.partition('=')[0]}" in stopped.stderr
        allowed = run("--allow-loss", "-m", "train", dropped, "data.shuffle=False")
        assert json.loads(allowed.stdout) == ["__main__", "data.shuffle=False"]

    def test_stops_on_a_key_of_its_own_yaml_that_would_be_dropped(self, project):
        project.write("train.py", SHOW)
        project.write("conf/mine.yaml", "defaults: [ppo_trainer]\ntrainer:\n  nnodes: many")
        result = run("train.py", "--config-dir", "conf", "--config-name=mine")
        assert (result.returncode, result.stdout) == (1, "")
        assert "conf/mine.yaml:3" in result.stderr

    @pytest.mark.parametrize(
        ("options", "imports", "expected"),
        [
            (["--like", "v0.6.1"], "", "0.6.1 installed"),
            (["--like", "stable", "--from", "0.7"], "import verl_compat", "stable 0.7.0"),
            ([], "import verl_compat", "None None"),
        ],
    )
    def test_is_told_its_maths(self, project, options, imports, expected):
        names = "VERL_COMPAT_LIKE", "VERL_COMPAT_WRITTEN_FOR"
        project.write("train.py", f"{imports}\nimport os; print(*map(os.environ.get, {names}))")
        assert run(*options, "train.py").stdout.strip() == expected

    def test_an_entry_point_that_is_missing(self):
        result = run("-m", "verl.trainer.nowhere")
        assert result.returncode == 2
        assert "has no verl.trainer.nowhere" in result.stderr

    def test_imports_the_paths_of_other_releases(self, project):
        paths = [
            "from verl.workers.rollout.utils import get_free_port",
            "from verl.utils.net_utils import get_free_port",
        ]
        project.write("train.py", "\n".join([*paths, "raise SystemExit(7)"]))
        assert run("train.py").returncode == 7

    @pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 5)])
    def test_gets_the_signals(self, project, number, status):
        code = "import signal, sys\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))\nprint(flush=True)\ninput()"
        project.write("train.py", code)
        with subprocess.Popen([*RUN, "train.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
            job.stdout.readline()
            job.send_signal(number)
            assert job.wait(60) == status


OWN_PROGRAM = """
import hydra, json, sys
from omegaconf import OmegaConf

@hydra.main(config_path="conf", config_name="job", version_base=None)
def main(config):
    config.reward_model.get("reward_manager")
    print(json.dumps(OmegaConf.to_container(config)))

main()
"""


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.usefixtures("newer_keys")
class TestOwnConfig:
    def composed(self, project, text, *arguments):
        project.write("app/main.py", OWN_PROGRAM)
        project.write("app/conf/job.yaml", text)
        result = run("app/main.py", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def test_its_keys_are_translated_and_those_that_it_reads_stay(self, project):
        project.write("app/conf/extra/small.yaml", "size: 2")
        text = f"hydra:\n  searchpath: ['file://{verl_compat.detect().path}/trainer/config']\n"
        text += "defaults: [ppo_trainer, _self_]\ncritic: {model: {fsdp_config: {param_offload: true}}}"
        config = self.composed(project, text, "reward_model.reward_manager=dapo", "+extra=small")
        assert config["reward_model"]["reward_manager"] == config["reward"]["reward_manager"]["name"] == "dapo"
        assert config["critic"]["fsdp"]["param_offload"] and "fsdp_config" not in config["critic"]["model"]
        assert config["extra"] == {"size": 2}

    def test_its_values_reach_the_job_and_nothing_else(self, project):
        given = {"api_key": "madeup0123456789", "a/b": 1, "Qwen2.5": {"x\ny": "1,2"}}
        text = (
            "hydra: {searchpath: ['pkg://verl.trainer.config']}\ndefaults: ['${oc.env:NO_SUCH,ppo_trainer}', _self_]\n"
        )
        project.write("conf/job.yaml", f"{text}custom_reward_function: {{reward_kwargs: {json.dumps(given)}}}")
        project.write("main.py", OWN_PROGRAM.replace("\n\nmain()", "\n    raise ValueError(sys.orig_argv)\nmain()"))
        result = run("main.py")
        assert json.loads(result.stdout)["reward"]["custom_reward_function"]["reward_kwargs"] == given
        assert "ValueError: [" in result.stderr and given["api_key"] not in result.stderr

    def test_a_search_path_into_a_checkout_finds_the_installed_verl(self, project):
        project.write("more/mine.yaml", "size: 2")
        text = "hydra:\n  searchpath: [file://verl/trainer/config, file://more]\ndefaults: [ppo_trainer, mine, _self_]"
        config = self.composed(project, text, "trainer.nnodes=3")
        assert (config["trainer"]["nnodes"], config["size"]) == (3, 2)

    def test_a_value_in_a_tree_of_its_own_is_converted(self, project):
        project.write("app/main.py", OWN_PROGRAM)
        rollout = "{multi_turn: {enable: true, tool_response_truncate_side: left}}"
        project.write("app/conf/job.yaml", f"actor_rollout_ref: {{rollout: {rollout}}}")
        job = translate_arguments(None, [], "0.7.1", "app/main.py")
        side = {"actor_rollout_ref.rollout.multi_turn.tool_response_truncate_side": "right"}
        assert (job.own_settings, job.problems) == ((side, []) if verl_compat.has("llm_server") else None, [])

    def test_a_tree_of_its_own_keeps_its_keys(self, project):
        project.write("app/conf/data/a.yaml", "size: 1")
        project.write("app/conf/data/b.yaml", "size: 2")
        text = "defaults: [data: a, _self_]\nreward_model: {}\nactor_rollout_ref: {actor: {grad_clip: 0.5}}"
        config = self.composed(project, text, "data=b", "actor_rollout_ref.actor.grad_clip=0.2")
        assert config["actor_rollout_ref"] == {"actor": {"grad_clip": 0.2, "optim": {"clip_grad": 0.2}}}
        assert config["data"] == {"size": 2}


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.usefixtures("newer_keys")
class TestVerlEntryPoints:
    def test_one_that_needs_a_checkout_gets_a_search_path(self):
        translated = translate_arguments("verl.experimental.one_step_off_policy.main_ppo", [OLD], None)
        assert translated.arguments == [NEW, "hydra.searchpath=[pkg://verl.trainer.config]"]

    def test_like_is_an_override(self):
        translated = translate_arguments("verl.trainer.main_ppo", [OLD], None, like="0.6.1")
        assert translated.arguments == [NEW, "++verl_compat.like=0.6.1"]
        with pytest.raises(verl_compat.ConfigError, match="would ignore --like"):
            translate_arguments("verl.model_merger", [], None, like="0.6.1")

    def test_the_defaults_of_the_source_are_pinned_unless_the_job_has_a_value(self, project):
        if verl_compat.detect().release < "0.9":
            pytest.skip("this release has the same default")
        key = "actor_rollout_ref.rollout.max_num_seqs"
        assert settings_in(translate_arguments("verl.trainer.main_ppo", [], "0.6.1").arguments)[key] == 1024
        text = "hydra: {searchpath: ['pkg://verl.trainer.config']}\ndefaults: [ppo_trainer, _self_]\n"
        file = project.write("conf/mine.yaml", text + "actor_rollout_ref: {rollout: {max_num_seqs: 7}}")
        flags = [f"--config-path={file.parent.resolve()}", "--config-name=mine"]
        pinned = settings_in(translate_arguments("verl.trainer.main_ppo", flags, "0.6.1").arguments)
        assert pinned and key not in pinned

    def test_hydras_flags_work_as_with_python(self):
        result = run("--from", "0.6.1", "-m", "verl.trainer.main_ppo", "--config-path=config", "--cfg", "job")
        assert "max_num_seqs: 1024" in result.stdout, result.stderr


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore::verl_compat.VerlCompatWarning")
@pytest.mark.sampled("0.6.1")
def test_the_command_line_of_a_far_release_trains(cpu_cluster, tmp_path):
    from verl_compat.testing import tiny_overrides

    here = verl_compat.detect().release
    far = "0.6.1" if verl_compat.has("reward_loop") else "0.9.1"
    reward = tmp_path / "reward.py"
    reward.write_text("def score(**sample):\n    return 0.625")
    prefix = "" if far == "0.6.1" else "reward."
    settings = [word for word in tiny_overrides(tmp_path) if "custom_reward_function" not in word]
    words = [
        *translate_overrides(settings, source=here, target=far).overrides,
        f"{prefix}custom_reward_function.path={reward}",
        f"{prefix}custom_reward_function.name=score",
        OLD.replace("True", "False") if far == "0.6.1" else NEW.replace("True", "False"),
        "trainer.total_training_steps=2",
        f"hydra.run.dir={tmp_path}",
    ]
    result = run("--from", far, "-m", "verl.trainer.main_ppo", *words)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "custom_reward_function.path is " in result.stderr
    assert re.findall(r"critic/score/mean:([\d.]+)", result.stdout)[:1] == ["0.625"]
    assert "actor/grad_norm" in result.stdout
