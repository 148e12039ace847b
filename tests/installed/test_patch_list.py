"""Each change to verl is a patch that says why it is there, and the manual lists them all."""

import re

import pytest

from patch_list import ROOT, generate, patches, source_files
from verl_compat.catalog.history import releases_with
from verl_compat.installed import lookup


def test_the_list_has_a_row_for_each_patch():
    assert generate().count("\n| `") == len(list(patches())) > 0


def test_a_target_may_use_a_constant_of_its_module():
    targets = {row.function: row.target for row in patches()}

    assert targets["_start_row"] == "verl.experimental.agent_loop.tool_agent_loop:ToolAgentLoop.run"


def test_every_patch_has_a_reason():
    assert [row for row in patches() if not row.reason] == []


def test_a_patch_has_the_releases_of_its_trait():
    releases = {row.function: row.releases for row in patches()}

    assert releases["_fit_encoded_prompt"] == "0.7.0 to 0.9.0"
    assert releases["_read_sample_column"] == "0.6.0 to 0.7.1"
    assert releases["save_whole"] == "all"


def test_only_the_test_bed_imports_unittest():
    importers = [
        str(file.relative_to(ROOT))
        for package, file in source_files()
        if package != "verl_compat.testing"
        and re.search(r"^\s*(from|import) unittest\b", file.read_text("utf-8"), re.M)
    ]

    assert importers == []


@pytest.mark.verl
def test_each_target_in_verl_is_in_some_release():
    # Ray adds `remote` to an actor's class, so verl's source does not have it.
    targets = {row.target.removesuffix(".remote") for row in patches() if re.match("verl[.:]", row.target)}

    assert {target for target in targets if not (lookup.exists(target) or releases_with(target))} == set()
