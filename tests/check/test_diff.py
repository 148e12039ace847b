"""The patch of `fix --diff` is made from the edits. git must make of it what `fix` would write."""

import subprocess

import pytest
from hypothesis import HealthCheck, assume, given, settings, strategies as st

from verl_compat.check import rewriting
from verl_compat.check.findings import Edit, Source

TEXTS = st.lists(st.sampled_from(["a", "b\n", "\n", "c\r\n", "d\ne\nf\ng\nh\ni\nj\nk\n"]), max_size=12).map("".join)


@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(TEXTS.filter(bool), st.data())
def test_git_applies_the_patch(project, text, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)), min_size=2, max_size=8)))
    source = Source(project.write("a.txt", text.encode()), text)
    edits = (Edit(*span, data.draw(TEXTS)) for span in zip(places[::2], places[1::2], strict=False))
    source.add(0, "moved-key", "", [], "").edits = tuple(edits)
    new = rewriting.rewritten(source)
    assume(new != text and "\r" not in new.replace("\r\n", ""))  # a lone one is shown escaped
    patch = rewriting.diff(source).text
    subprocess.run(["git", "apply", "-p0", "--whitespace=nowarn"], input=patch, check=True)
    assert source.path.read_bytes() == new.encode()


JOB = "python -m verl.trainer.main_ppo custom_reward_function.path=r.py actor_rollout_ref.rollout.name=vllm"
FIX = ["fix", "--to", "0.9.1", "--diff"]


@pytest.mark.parametrize(
    ("secret", "line"),
    [
        ("hunter2!", "export WANDB_API_KEY={}"),
        ("hunter2!", "DB_PASSWORD='{}'"),
        ("hunter2!", "export HF_TOKEN={}"),
        ("hunter2!", "login --password {}"),
        ("hunter2!", 'curl -H "Authorization: Bearer {}" localhost'),
        ("hunter2!", "JUDGE=https://me:{}@localhost/v1"),
        ("0a1b2c3d" * 5, "wandb login {}"),
        ("hf_" + "aB" * 17, "hf auth login --token {}"),
    ],
)
def test_a_secret_beside_a_change_is_hidden(project, secret, line):
    project.write("a.sh", f"{line.format(secret)}\n{JOB}\n")
    result = project.run(*FIX)
    assert f" {line.format('<hidden>')}\n" in result.stdout
    assert secret not in result.output
    assert "The patch for a.sh hides a likely secret" in result.stderr


def test_a_secret_in_a_changed_line_is_hidden(project):
    project.write("a.sh", f"{JOB} +judge.api_key=hunter2!\n")
    result = project.run(*FIX)
    assert (result.stdout.count("+judge.api_key=<hidden>"), "hunter2" in result.output) == (2, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", f"export WANDB_API_KEY=hunter2!\nset -x\n{JOB}\n"),
        ("a.sh", f'export WANDB_API_KEY="$KEY" HF_TOKEN=${{TOKEN}}\n{JOB} data.prompt_key=question\n'),
        ("a.sh", f"# Set your API_KEY first; the password comes later.\n{JOB}\n"),
        ("a.sh", f"# See github.com/verl-project/verl/commit/{'0a1b2c3d' * 5}\n{JOB}\n"),
        ("a.py", "api_key = settings.api_key\nfrom verl.trainer.main_ppo import create_rl_dataset\n"),
        (
            "a.py",
            "from m import Qwen2VLForConditionalGeneration\nfrom verl.trainer.main_ppo import create_rl_dataset\n",
        ),
    ],
)
def test_the_patch_applies_where_it_need_show_no_secret(project, name, text):
    file = project.write(name, text)
    result = project.run(*FIX)
    assert "hunter2" not in result.output
    assert "cannot apply" not in result.stderr
    subprocess.run(["git", "apply", "-p0"], input=result.stdout_bytes, check=True)
    assert file.read_text() != text


def test_a_secret_in_python_is_hidden(project):
    project.write("a.py", 'os.environ["HF_TOKEN"] = "hunter2!"\nfrom verl.trainer.main_ppo import create_rl_dataset\n')
    assert ' os.environ["HF_TOKEN"] = "<hidden>"\n' in project.run(*FIX).stdout
