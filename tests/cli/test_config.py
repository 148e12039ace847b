import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from omegaconf import OmegaConf

from verl_compat.cli import main

CLEAN = """\
custom_reward_function:
  path: r.py
actor_rollout_ref:
  actor:
    optim:
      lr: 0.000001
critic:
  optim:
    lr: 0.000001
"""
EXPECTED = {
    "reward": {"custom_reward_function": {"path": "r.py"}},
    "actor_rollout_ref": {"actor": {"optim": {"lr": 1e-6}}},
    "critic": {"optim": {"lr": 1e-6}},
}


def config(*arguments, **options):
    return CliRunner().invoke(main, ["config", *map(str, arguments), "--to", "0.9.1"], **options)


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.000001", "1e-6"),
        CLEAN.replace("0.000001", "'1e-6'"),
        "---\n# A comment, and sections left empty.\ndata:\ntrainer: {}\n" + CLEAN,
        CLEAN.replace("    optim:", "    optim: &optim").removesuffix("lr: 0.000001\n") + "<<: *optim\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(file, content):
    result = config(file(content))
    assert (result.exit_code, OmegaConf.create(result.stdout)) == (0, EXPECTED)
    assert result.stderr.startswith("moved: custom_reward_function.path is reward.custom_reward_function.path")


def test_text_that_looks_like_something_else_stays_text(file):
    content = "mine: {a: '1e-6', b: 2025-01-01, c: 'no', d: '${x}', e: größe}\n"
    assert OmegaConf.create(config(file(content)).stdout) == OmegaConf.create(content)


def test_overrides_beat_the_file_in_any_spelling(file):
    result = config(file(CLEAN), "reward.custom_reward_function.path=new.py", "~critic")
    expected = {**EXPECTED, "reward": {"custom_reward_function": {"path": "new.py"}}}
    del expected["critic"]
    assert OmegaConf.create(result.stdout) == expected


def test_standard_input():
    assert OmegaConf.create(config("-", input=CLEAN).stdout) == EXPECTED


def test_overrides_come_out_safe_for_a_shell():
    result = config("custom_reward_function.path='$(x) y.py'", "trainer.nnodes=2", "--from", "0.6.1")
    assert shlex.split(result.stdout) == ["reward.custom_reward_function.path='$(x) y.py'", "trainer.nnodes=2"]
    assert result.exit_code == 0 and "default: actor_rollout_ref.rollout.max_num_seqs" in result.stderr


def test_a_loss_is_a_finding():
    result = config("data.sampler.class_path=s.py")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("removed (lost): data.sampler.class_path")


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trainer:\n  nnodes: [1\n", "line 3"),
        ("trainer:\n\tnnodes: 1\n", "with a tab"),
        ("trainer:\n  nnodes:\xa01\n  device: cpu\n", "no-break space"),
        ("```yaml\ntrainer:\n  nnodes: 1\n```\n", "Markdown's fence"),
        ("trainer:\n\xa0\xa0nnodes: 1\n", "line 2: this key has U+00A0"),
        ("data:\n  train_files: \u201ca.parquet\u201d\n", "quotation mark"),
        ("trainer" + ".a" * 500 + ": 1", "more than 32 deep"),
        ("trainer:\n  nnodes: 1\n  nnodes: 2\n", "line 3: nnodes is set twice"),
        ("trainer:\n  nnodes: two\n", "trainer.nnodes must be a number"),
        ("a: 1\n---\nb: 2\n", "another document"),
        ("- a\n", "holds a list"),
        ("a: !!python/name:os.getcwd\n", "line 1"),
        ("a: !!int x\n", "YAML type"),
        (b"a: 1\nb: gr\xf6\xdfe\n", "line 2"),
        ("a: &a [*a]\n", "line 1"),
        pytest.param(BOMB, "100,000 values", id="alias bomb"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]\n", "4 MiB", id="text bomb"),
        pytest.param("a: " + "[" * 200, "32 levels", id="deep"),
        pytest.param("#" * (5 << 20), "4 MiB", id="large"),
    ],
)
def test_a_bad_file_gets_its_name_and_the_cause(file, content, message):
    result = config(file(content))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "job.yaml" in result.stderr and message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.yaml"], "missing.yaml: No such file"), (["a=1", "--from", "0.3"], "not a known verl release")],
)
def test_a_wrong_call(arguments, message):
    result = config(*arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_comments_follow_their_keys(file):
    content = "# @package _global_\n# About the job.\ncritic:\n  # Keeps it steady.\n  grad_clip: 2.0  # tuned\n"
    assert config(file(content)).stdout == (
        "# @package _global_\n# About the job.\ncritic:\n  optim:\n"
        "    # Keeps it steady.\n    clip_grad: 2.0  # tuned\n"
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# @package critic\ngrad_clip: 2.0\n", "# @package critic\noptim:\n  clip_grad: 2.0\n"),
        ("# @package reward_model\nnum_workers: 2\n", "# @package _global_\nreward:\n  num_workers: 2\n"),
    ],
)
def test_a_file_is_translated_where_its_header_puts_it(file, old, new):
    assert config(file(old)).stdout == new


def test_an_override_changes_one_item_of_a_list(file):
    result = config(
        file("trainer:\n  logger: [console, wandb, file]\n"), "trainer.logger.1=mlflow", "~trainer.logger.0"
    )
    assert OmegaConf.create(result.stdout) == {"trainer": {"logger": ["mlflow", "file"]}}


def test_pyyaml_without_libyaml(file):
    code = "import sys; sys.modules['yaml._yaml'] = None; from verl_compat.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "config", file(CLEAN), "--to", "0.9.1"], text=True)
    assert OmegaConf.create(printed) == EXPECTED


def test_a_line_break_is_not_handed_to_xargs():
    result = config("+custom_reward_function.reward_kwargs.rubric='Be short.\nBe right.'")
    assert (result.exit_code, result.stdout, "xargs" in result.stderr) == (2, "", True)


@pytest.mark.parametrize(("parser", "release", "status"), [("qwen3_coder", "0.7.0", 1), ("qwen3_coder", "0.7.1", 0)])
def test_a_tool_parser_that_the_release_lacks_is_reported(parser, release, status):
    arguments = ["config", f"actor_rollout_ref.rollout.multi_turn.format={parser}", "--to", release]
    assert CliRunner().invoke(main, arguments).exit_code == status
