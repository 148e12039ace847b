"""No message has a value that could be a secret, or a line that a user's name began."""

import traceback

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from verl_compat import ConfigError
from verl_compat.catalog import config_keys
from verl_compat.config import translate, translate_overrides
from verl_compat.config.decisions import CONVERTED, SPELLINGS
from verl_compat.config.display import shown_value
from verl_compat.config.overrides import as_override
from verl_compat.config.tree import flatten, nest
from verl_compat.config.yaml_file import parse_yaml

pytestmark = pytest.mark.filterwarnings("ignore::verl_compat.VerlCompatWarning")
SECRET = "canary0123456789abc"


def said(function, *arguments, **options):
    try:
        return "\n".join(map(str, function(*arguments, **options).changes))
    except ConfigError as error:
        return "".join(traceback.format_exception(type(error), error, None))


@pytest.mark.parametrize(("source", "target"), [(None, "0.6.0"), ("0.6.0", "0.9.1"), ("0.9.1", "0.7.0")])
def test_no_key_shows_a_secret(source, target):
    sections = [key for key in config_keys.sections() if "." not in key]
    jobs = [{key: SECRET} for key in (*CONVERTED, *sections, "trainer.nnodes", "verl_compat", "verl_compat.like")]
    jobs += [{name.key: f"{SECRET}{place}" for place, name in enumerate(row)} for row in SPELLINGS]
    for job in jobs:
        assert SECRET not in said(translate, nest(job), source=source, target=target, strict=False)


@pytest.mark.parametrize("value", ["*{}", "!{} x", "!!int {}", "'{}", "{}: x", "{}\n\tb: 1", "[{}", '"\\{}"'])
def test_no_yaml_error_quotes_the_file(value):
    text = said(parse_yaml, f"key: {value.format(SECRET)}\n".encode(), "job.yaml")
    assert "job.yaml" in text
    assert SECRET not in text


@pytest.mark.parametrize("value", ["{}=x", "'{}", "[{}", "{}(1)", "{}é", "${{{}"])
def test_no_override_error_quotes_the_value(value):
    text = said(translate_overrides, [f"+mine.key={value.format(SECRET)}"], target="0.9.1")
    assert "mine.key" in text
    assert SECRET not in text


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("trainer.nnodes", "two", "'two'"),
        ("data.train_files", ["~/data/a.parquet"], "['~/data/a.parquet']"),
        ("mine.judge", "${oc.env:KEY}", "'${oc.env:KEY}'"),
        ("mine.judge", "${oc.env:KEY,abc}", "<hidden>"),
        ("mine.pin", 1234, "<hidden>"),
        ("data.train_files", "https://user:word@host/a", "<hidden>"),
    ],
)
def test_what_is_shown(key, value, shown):
    assert shown_value(key, value) == shown


def test_translation_calls_no_resolver(monkeypatch):
    monkeypatch.setenv("ALPHA", "8")
    settings = nest(
        {f"actor_rollout_ref.model.lora.{k}": v for k, v in {"rank": 4, "alpha": "${oc.env:ALPHA}"}.items()}
    )
    result = translate(OmegaConf.create(settings), target="0.6.1").config
    assert OmegaConf.to_container(result.actor_rollout_ref.model)["lora_alpha"] == "${oc.env:ALPHA}"


def test_a_name_begins_no_line():
    (change,) = translate({"data": {"sampler": {"a\n::error::b": 1}}}, target="0.9.1", strict=False).changes
    assert "\n" not in change.message


@pytest.mark.parametrize("name", ["openai/gsm8k", "v1.5", "a b", "a:b,c", "3d", "a@b", "a\\b"])
def test_a_name_stays_text_in_an_override(name):
    ((key, value),) = flatten({"mine": {name: {"weight": 2}}}).items()
    (parsed,) = OverridesParser.create().parse_overrides([as_override("+", key, value)])
    assert (parsed.key_or_group, parsed.value()) == ("mine", {name: {"weight": 2}})


@pytest.mark.parametrize("name", ["a\nb", "数学", "1.5", "it's"])
def test_a_name_that_no_override_can_hold_is_refused(name):
    ((key, value),) = flatten({"mine": {name: 2}}).items()
    with pytest.raises(ConfigError, match="Set it in a YAML file"):
        as_override("+", key, value)
