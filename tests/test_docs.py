"""Runs each page's Python examples, in order, as one script. `<!-- not run: why -->` before one leaves it out."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from verl_compat.catalog.releases import RELEASES
from verl_compat.catalog.stable_names import STABLE_NAMES
from verl_compat.config import build, refuse_losses, translate
from verl_compat.installed.lookup import FEATURES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
QUICK_START = ROOT / "docs/quickstart.md"
#: What the quick start's job needs on the CPU: a smaller size, and no GPU kernels.
ON_CPU = [
    "data.train_batch_size=4",
    "data.max_response_length=8",
    "data.dataloader_num_workers=0",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "actor_rollout_ref.rollout.enforce_eager=true",
    "actor_rollout_ref.rollout.max_num_seqs=32",
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "reward.num_workers=1",
    "trainer.total_training_steps=2",
]


def blocks(page, language):
    pattern = rf"(<!-- not run: \S.*-->\n)?```{language}\n((?s:.*?))^```"
    return [code for left_out, code in re.findall(pattern, page.read_text("utf-8"), re.MULTILINE) if not left_out]


def scripts():
    for page in PAGES:
        if page != QUICK_START and (script := "\n".join(blocks(page, "python"))):
            slow = [pytest.mark.cluster, pytest.mark.full]
            quick = [pytest.mark.verl, pytest.mark.sampled("0.6.0")]
            yield pytest.param(script, id=page.name, marks=slow if "cpu_cluster" in script else quick)


@pytest.mark.parametrize("script", list(scripts()))
def test_the_examples_run(script, tmp_path, shared_cluster):
    shared_cluster.stop()
    (tmp_path / "page.py").write_text(script, "utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


@pytest.fixture
def quick_settings():
    (text,) = blocks(QUICK_START, "yaml")
    return yaml.safe_load(text)


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_has_the_keys_of_the_quick_start(quick_settings, release):
    assert [change for change in translate(quick_settings, target=release).changes if change.lost] == []


@pytest.mark.verl
def test_the_config_of_the_quick_start_builds(quick_settings):
    config = build(quick_settings).config
    refuse_losses(config)
    assert config.actor_rollout_ref.actor.optim.lr == 1e-6


@pytest.mark.cluster
@pytest.mark.engines
@pytest.mark.full
def test_the_quick_start_trains_and_exports(cpu_cluster, tiny_job, tmp_path):
    from transformers import AutoModelForCausalLM

    model = tiny_job().actor_rollout_ref.model.path
    (folder := tmp_path / "reader").mkdir()
    for name, language in (("job.yaml", "yaml"), ("train.py", "python")):
        (folder / name).write_text(*blocks(QUICK_START, language), "utf-8")
    _, train, export = (shlex.split(text.replace("_40", "_2"), comments=True) for text in blocks(QUICK_START, "sh"))

    overrides = [*ON_CPU, f"actor_rollout_ref.model.path={model}"]
    subprocess.run([sys.executable, *train[1:], *overrides], cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "verl_compat", *export[1:]], cwd=folder, check=True)

    assert AutoModelForCausalLM.from_pretrained(folder / "my_model").config.model_type == "qwen2"


def leads_somewhere(folder, link, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    if not (anchor and target.is_file()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https://)([^)]+)", page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(page.parent, link, page)] == []


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("verl_compat", "adapters") for file in (ROOT / folder).rglob("*.py")]
    links = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8"))}
    assert links and [link for link in links if not leads_somewhere(ROOT, link)] == []


def test_every_stable_name_and_feature_is_in_the_manual():
    page = (ROOT / "docs/imports.md").read_text("utf-8")
    assert [name for name in (*STABLE_NAMES, *FEATURES) if not re.search(rf"`{name}\b", page)] == []
