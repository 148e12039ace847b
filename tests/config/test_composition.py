"""The quick ways to compose and to read overrides give what Hydra gives."""

import random

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings, strategies as st

from verl_compat import ConfigError
from verl_compat.catalog import KNOWN_RELEASES, config_files
from verl_compat.config import composition
from verl_compat.config.composition import OwnFolder, VerlFolder, compose, compose_with_hydra
from verl_compat.config.overrides import parse_overrides
from verl_compat.config.tree import leaves, nest


def outcome(function, *arguments):
    try:
        return function(*arguments).parts
    except ConfigError as error:
        return str(error)


@pytest.mark.parametrize("release", KNOWN_RELEASES)
def test_verls_own_configs_compose_as_in_hydra_and_without_it(release, monkeypatch):
    monkeypatch.setattr(composition, "compose_with_hydra", None)
    has_engines = VerlFolder(release).has_group("model_engine")
    for folder, name in set(config_files.entry_points(release).values()):
        for choices in [(), ("model_engine=megatron",)][: 1 + (has_engines and name == "ppo_trainer")]:
            job = (VerlFolder(release, folder), VerlFolder(release)), name, choices
            if not isinstance(expected := outcome(compose_with_hydra, *job), str):
                found, tree = compose.__wrapped__(*job), {}
                assert found.parts == expected
                for part in expected:
                    nest(part.values(), tree)
                assert found.values == dict(leaves(tree))


FILES = ["base", "a/x", "a/y", "b/x", "b/y", "a/c/x", "a/c/y"]
ITEMS = {
    "": ["base", "base@p", "a/y", "a/c/x@q", {"a": "x"}, {"a@p": "y"}, {"b": "x"}, {"b": "${a}"}, {"a/c": "x"}],
    "a": [{"c": "x"}, {"c@_global_": "y"}, {"/b": "y"}, {"../b@q": "x"}, "/base", "y", {"c@_here_": "x"}],
    "anywhere": ["_self_", {"override /b": "y"}, {"override a": "y"}, {"optional b": "z"}, {"/b": None}, {"/b": ["x"]}],
}


def test_random_trees_compose_as_in_hydra(tmp_path, seeds=range(80)):
    composed = 0
    for draw in map(random.Random, seeds):
        for name in ["job", *FILES]:
            items = ITEMS.get(name.rpartition("/")[0], []) * 3 + ITEMS["anywhere"]
            count = draw.choice([1, 2, 3] if name == "job" else [0, 0, 0, 0, 1])
            header = draw.choice(["", "", "# @package _global_\n", "# @package r.s\n"])
            (file := tmp_path / f"{name}.yaml").parent.mkdir(exist_ok=True)
            file.write_text(header + yaml.safe_dump({"defaults": draw.sample(items, count), "key": name}))
        choices = draw.choice([(), (), (), ("a=y",), ("a@p=x",), ("+b=y",), ("~a",), ("a/c=y",)])
        job = (OwnFolder(tmp_path),), "job", choices
        expected = outcome(compose_with_hydra, *job)
        assert outcome(compose, *job) == expected
        composed += not isinstance(expected, str)
    assert composed > len(seeds) / 4


@pytest.mark.parametrize("item", [{"site": "${oc.env:SITE}"}, "site/${oc.env:SITE}", {"site": "${${x}.env:SITE}"}])
def test_a_resolver_is_not_called(tmp_path, monkeypatch, item):
    monkeypatch.setenv("SITE", "canary")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"defaults": [item]}))
    with pytest.raises(ConfigError, match="use a resolver"):
        compose((OwnFolder(tmp_path),), "job")


def test_a_job_that_starts_may_have_its_resolver_called(tmp_path, monkeypatch):
    monkeypatch.setenv("SITE", "a")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/a.yaml").write_text("nodes: 2")
    (tmp_path / "job.yaml").write_text("defaults:\n  - site: ${oc.env:SITE}")
    assert compose((OwnFolder(tmp_path),), "job", resolves=True).values == {"site.nodes": 2}


PIECES = st.sampled_from([*"0019..__+-eE/x", "inf", "NaN", "null", "True", "FALSE", "1e-6", "10"])
WORDS = st.lists(PIECES, min_size=1, max_size=4).map("".join)
QUOTED = st.builds("{0}{1}{0}".format, st.sampled_from("'\""), st.text("a ,$[\n", max_size=3))
LISTS = st.builds(str.join, st.sampled_from([",", ", "]), st.lists(WORDS | QUOTED, max_size=3)).map("[{}]".format)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["", "+", "++"]), WORDS | QUOTED | LISTS)
def test_an_override_is_read_as_hydra_reads_it(prefix, value):
    text = f"{prefix}a.b={value}"
    (ours,), (theirs,) = parse_overrides([text]), OverridesParser.create().parse_overrides([text])
    assert (ours.prefix, repr(ours.values)) == (prefix, repr({"a.b": theirs.value()}))
