"""Runs each page's Python examples, in order, as one script. `<!-- not run: why -->` before one leaves it out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from verl_compat.catalog.stable_names import STABLE_NAMES
from verl_compat.installed.lookup import FEATURES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: \S.*-->\n)?```python\n((?s:.*?))^```", re.MULTILINE)


def scripts():
    for page in PAGES:
        if script := "\n".join(code for left_out, code in EXAMPLE.findall(page.read_text("utf-8")) if not left_out):
            slow = [pytest.mark.cluster, pytest.mark.full]
            quick = [pytest.mark.verl, pytest.mark.sampled("0.6.0")]
            yield pytest.param(script, id=page.name, marks=slow if "cpu_cluster" in script else quick)


@pytest.mark.parametrize("script", list(scripts()))
def test_the_examples_run(script, tmp_path, shared_cluster):
    shared_cluster.stop()
    (tmp_path / "page.py").write_text(script, "utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https://)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_stable_name_and_feature_is_in_the_manual():
    page = (ROOT / "docs/imports.md").read_text("utf-8")
    assert [name for name in (*STABLE_NAMES, *FEATURES) if not re.search(rf"`{name}\b", page)] == []
