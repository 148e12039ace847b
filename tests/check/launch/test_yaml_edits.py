"""Composing what `fix` wrote equals translating what was composed. Hydra itself composes, on jobs drawn at random."""

import shlex
import warnings
from functools import cache

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from hypothesis import HealthCheck, Phase, assume, given, settings, strategies as st
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.catalog import RELEASES
from verl_compat.config import translate
from verl_compat.config.interpolation import resolve
from verl_compat.config.moves import home, spellings
from verl_compat.config.schema import Schema
from verl_compat.config.tree import flatten, nest

PROGRAM = "import hydra\n\n@hydra.main('conf', 'job')\ndef main(config): ...\n"
WORKERS = "trainer.use_legacy_worker_impl"


@cache
def choices(source, target):
    """Keys that `source` reads, with values to give. Most have another name on `target`."""
    old, new = Schema(source), Schema(target)
    found = {"trainer.nnodes": [2, 3], "actor_rollout_ref.rollout.n": [2, 3]}
    for key in old.defaults:
        default = resolve(key, old.defaults)
        if spellings(key) and home(key, old) == key != home(key, new) and isinstance(default, int | float):
            found[key] = [not default] if isinstance(default, bool) else [default + 2, default + 4]
    return found


@st.composite
def jobs(draw):
    """A target, and the settings of a primary config, of a file in a group and of a command line."""
    source, target = draw(st.sampled_from([(a, b) for a in RELEASES for b in RELEASES if len(choices(a, b)) > 2]))
    keys = draw(st.lists(st.sampled_from(sorted(choices(source, target))), min_size=2, max_size=6, unique=True))
    layers = [{}, {}, {}]
    for key in keys:
        for place in draw(st.sets(st.integers(0, 2), min_size=1, max_size=2)):
            layers[place][key] = draw(st.sampled_from(choices(source, target)[key]))
    if WORKERS in Schema(target).defaults and draw(st.booleans()):
        layers[draw(st.integers(0, 2))][WORKERS] = "disable"
    return target, layers, draw(st.booleans())


def write(project, layers, is_self_first):
    primary, group, line = layers
    sections = {key.partition(".")[0] for key in group}
    # `fix` leaves a key that would have to go to another file, as those of reward_model would.
    package = sections.pop() if sections in ({"critic"}, {"actor_rollout_ref"}) else "_global_"
    inside = nest(group) if package == "_global_" else nest(group)[package]
    order = ["_self_", {"part": "a"}] if is_self_first else [{"part": "a"}, "_self_"]
    top = {"hydra": {"searchpath": ["pkg://verl.trainer.config"]}, "defaults": ["ppo_trainer", *order]}
    (project.root / "base/ppo_trainer.yaml").unlink(missing_ok=True)  # of the job before
    project.write("main.py", PROGRAM)
    project.write("conf/job.yaml", yaml.safe_dump(top | nest(primary), sort_keys=False))
    project.write("conf/part/a.yaml", f"# @package {package}\n" + (yaml.safe_dump(inside) if inside else ""))
    project.write("go.sh", " ".join(["python main.py", *(f"{key}={value}" for key, value in line.items())]) + "\n")


def composed(project, defaults):
    """The job in go.sh, on these of verl's defaults."""
    project.write("base/ppo_trainer.yaml", yaml.safe_dump(nest(defaults)))
    overrides = [*shlex.split((project.root / "go.sh").read_text())[2:], f"hydra.searchpath=[{project.root}/base]"]
    loader = ConfigLoaderImpl(create_config_search_path(str(project.root / "conf")))
    tree = OmegaConf.to_container(loader.load_configuration("job", overrides, RunMode.RUN, from_shell=False))
    return flatten({name: value for name, value in tree.items() if name != "hydra"})


@settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(jobs())
def test_composing_the_translation_equals_translating_the_composition(project, job):
    target, layers, is_self_first = job
    primary, group, line = layers
    merged = (primary | group if is_self_first else group | primary) | line
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VerlCompatWarning)
        try:
            expected = flatten(translate(nest(merged), target=target, strict=True).config)
        except ConfigError:
            assume(False)  # `fix` leaves a setting whose effect would be lost
    write(project, layers, is_self_first)
    result = project.run("fix", "--to", target)
    assert result.exit_code == 0, result.output
    schema = Schema(target, worker_impl=merged.get(WORKERS))
    # Only the keys in play, since OmegaConf needs a second for all of verl's.
    names = {*merged, *(name.key for key in merged for name in spellings(key))} & schema.defaults.keys()
    found = composed(project, {key: schema.defaults[key] for key in names})
    for key in {*expected, *(home(key, schema) for key in merged)}:
        assert resolve(key, {**schema.defaults, **found}) == resolve(key, {**schema.defaults, **expected}), key
