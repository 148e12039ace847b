"""The installed verl's complete config, and the guard for code that takes one."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.adapter_paths import CHECKPOINT_ENGINES, engine_module
from verl_compat.catalog import config_keys
from verl_compat.catalog.maths import INSTALLED, SOURCE_KEY, SOURCE_VARIABLE
from verl_compat.cluster import environment
from verl_compat.config.conversions import EXTERNAL_MODULES
from verl_compat.config.decisions import ASYNC_SECTIONS, MODEL, MULTI_TURN, REF
from verl_compat.config.dropped import changes_for_job, is_unused_model
from verl_compat.config.interpolation import has_reference, referent, resolve
from verl_compat.config.moves import home, homes, spellings
from verl_compat.config.overrides import apply_overrides, parse_overrides
from verl_compat.config.report import Change, Translation, announce_dropped
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState
from verl_compat.config.translation import CONFIG_NAMES, read_settings, run_translation, schema_for, to_omegaconf
from verl_compat.config.tree import Flat, Opaque, is_index, leaves, lineage, nest
from verl_compat.config.typos import report_typos
from verl_compat.errors import ConfigError
from verl_compat.installed.detection import detect
from verl_compat.installed.packages import older_than

if TYPE_CHECKING:
    from omegaconf import DictConfig

#: Each model's path, with the section that overrides its config.json.
_MODEL_PATHS = {
    f"{MODEL}.path": f"{MODEL}.override_config",
    "critic.model.path": "critic.model.override_config",
    "reward_model.model.path": "",
    "reward.reward_model.model_path": "",
}


def build(
    settings: object = None,
    overrides: Iterable[str] = (),
    *,
    source: str | None = None,
    strict: bool = True,
    pin_defaults: bool | None = None,
    config_name: str | None = None,
) -> Translation:
    """The installed verl's own config, with ``settings`` and then ``overrides`` translated onto it.

    A setting whose effect is dropped raises ConfigError, or warns if not ``strict``. With ``source``, the job has that
    release's maths and defaults. ``pin_defaults=False`` takes the installed defaults, and True also pins those that
    concern only speed or hardware.
    """
    state, tree = _translate_onto_installed(settings, overrides, source, pin_defaults, config_name)
    changes = changes_for_job(state)
    announce_dropped(changes, strict)
    if state.source and state.values.get(SOURCE_KEY) is None:
        state.values[SOURCE_KEY] = state.source.release
    return Translation(_complete(tree, state), changes)


def rebuild(config: DictConfig, overrides: Iterable[str]) -> DictConfig:
    """A complete config of the installed verl, with overrides. The release that it was written for stays."""
    state, tree = _translate_onto_installed(config, overrides, detect().release, False, None)
    if dropped := [change.message for change in changes_for_job(state) if change.lost]:
        raise ConfigError("\n".join(dropped))
    return _complete(tree, state)


def _translate_onto_installed(
    settings: object, overrides: Iterable[str], source: str | None, pin_defaults: bool | None, config_name: str | None
) -> tuple[TranslationState, dict[str, Any]]:
    values = read_settings({} if settings is None else settings)
    extended = _take_hydra_keys(values)
    overrides = overrides if isinstance(overrides, str) else list(overrides)
    explicit = apply_overrides(values, overrides)
    schema = schema_for(values, None, config_name or extended)
    values.pop("model_engine", None)
    tree = copy.deepcopy(_compose(detect().path, schema.backend, schema.fully_async))
    if schema.fully_async and "async_training" not in tree:
        # The wheels before 0.7.1 have no such config. Its own sections serve our separate mode there.
        first = config_keys.defaults("0.7.1", "fully_async")
        nest({key: value for key, value in first.items() if key.startswith(ASYNC_SECTIONS)}, tree)
    schema = replace(schema, composed=dict(leaves(tree)))
    defaults_of = source or _written_for(values)
    state = run_translation(
        values, source, schema, explicit=explicit, pin_defaults=pin_defaults, defaults_of=defaults_of
    )
    added = parse_overrides([text for text in overrides if text.lstrip().startswith("+")])
    report_typos(state, {key for override in added for key in override.values})
    return state, tree


def _written_for(values: Flat) -> str | None:
    """The release that settings name, or `verl-compat run --from`. They may be in the installed spelling by now."""
    release = resolve(SOURCE_KEY, values) or os.environ.get(SOURCE_VARIABLE)
    is_named = release and release != INSTALLED and not has_reference(release) and not isinstance(release, Opaque)
    return str(release) if is_named else None


def _complete(tree: dict[str, Any], state: TranslationState) -> DictConfig:
    _serve_both_workers(state)
    if EXTERNAL_MODULES in state.origins and (inherited := os.environ.get(environment.EXTERNAL_MODULES)):
        # Ray's runtime environment would hide the value that the workers inherit.
        state.values[EXTERNAL_MODULES] = environment.join_modules(inherited, state.values[EXTERNAL_MODULES])
    _lay_over(tree, state)
    return to_omegaconf(tree, struct=True)


def _take_hydra_keys(values: Flat) -> str | None:
    """Drops what a primary config says to Hydra, and returns the verl config that it extends."""
    for key in [key for key in values if key.startswith("hydra.")]:
        del values[key]
    bases = [base for base in values.pop("defaults", None) or () if base != "_self_"]
    if len(bases) > 1 or not all(isinstance(base, str) and base.lstrip("/") in CONFIG_NAMES for base in bases):
        raise ConfigError(f"The defaults list names {bases}. Compose it with Hydra, and pass the result.")
    return bases[0].lstrip("/") if bases else None


@cache
def _compose(package: Path, backend: str, fully_async: bool) -> dict[str, Any]:
    """Composes without Hydra's global state, which a program under `hydra.main` is using."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path
    from hydra.errors import HydraException
    from hydra.types import RunMode
    from omegaconf import OmegaConf

    base = package / "trainer" / "config"
    has_own_file = backend == "megatron" and (base / "ppo_megatron_trainer.yaml").exists()
    folder, name = base, "ppo_megatron_trainer" if has_own_file else "ppo_trainer"
    overrides = [] if backend == "fsdp" or has_own_file else [f"model_engine={backend}"]
    if fully_async and (experimental := package / "experimental/fully_async_policy/config").is_dir():
        folder, name = experimental, f"fully_async_{name}"
        # Its own search path is relative to verl's checkout, or imports verl.
        overrides.append(f"hydra.searchpath=['file://{base}']")
    try:
        loader = ConfigLoaderImpl(create_config_search_path(f"file://{folder}"))
        config = loader.load_configuration(name, overrides, RunMode.RUN, from_shell=False)
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"verl {detect().version} has no config for the backend {backend}: {cause}") from error
    tree: Any = OmegaConf.to_container(config)
    del tree["hydra"]
    return tree


def _serve_both_workers(state: TranslationState) -> None:
    """Sets the names that other workers read too: a trainer may switch them, and projects bring their own."""
    target = state.target
    legacy, engine = (Schema("0.7.1", target.backend, worker_impl=impl) for impl in ("auto", "disable"))
    for key in list(state.values):
        names = spellings(key)
        if homes(names, legacy) == homes(names, engine) or home(key, target) != key or state.is_default(key):
            continue
        for name in names:
            if name.key in target.defaults and state.value(name.key) != state.value(key):
                state.write(name.key, state.value(key), key)
    for option in ("strategy", "use_torch_compile"):
        # The legacy reference policy follows the actor in these, and its engine's section does not.
        key = f"{REF}.fsdp_config.{option}"
        if key in target.defaults and key not in state.explicit and not state.is_chosen(key):
            state.values[key] = state.value(f"{REF}.{option}")


def _lay_over(tree: dict[str, Any], state: TranslationState) -> None:
    defaults = state.target.defaults
    sections = {name for key in state.values for name in lineage(key) if name != key and name in defaults}
    for section in sorted(sections):
        # A section that refers to another becomes a copy of it, so that one key can differ.
        if shared := referent(defaults[section], section):
            nest({section + name[len(shared) :]: state.value(name) for name in _under(shared, state)}, tree)
    nest({key: value for key, value in state.values.items() if not isinstance(value, Opaque)}, tree)
    for key, value in state.values.items():
        if isinstance(value, Opaque):
            _delete(tree, key)


def _under(section: str, state: TranslationState) -> list[str]:
    return [key for key in (*state.target.defaults, *state.values) if key.startswith(f"{section}.")]


def _delete(tree: object, key: str) -> None:
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.get(section) if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        tree.pop(name, None)
    elif isinstance(tree, list) and is_index(name):
        del tree[int(name) : int(name) + 1 or None]


def refuse_losses(config: object) -> None:
    """Raises ConfigError if the installed verl would ignore or misread a setting of a complete config."""
    values = read_settings(config)
    schema = schema_for(values, None, None)
    state = run_translation(values, schema.release, schema)
    problems = [
        f"{change.message} `verl_compat.config.build` translates it." if change.to else change.message
        for change in changes_for_job(state)
        if change.lost
        or _holds_refused_value(state, change)
        or (any(_was_missed(state, key) for key in change.to) and _must_refuse(state, change))
    ]
    problems += _misread_models(state)
    if problems:
        raise ConfigError("\n".join(problems))


def _holds_refused_value(state: TranslationState, change: Change) -> bool:
    """`build` replaces such a value, but this config still has it."""
    return change.kind == "invalid" and replace(change, lost=True) in state.changes


def _must_refuse(state: TranslationState, change: Change) -> bool:
    """False where the job does what the setting says, although the config lacks what `build` would add."""
    if change.key.rpartition(".")[0].endswith(".model.lora"):
        return False  # `run` and `Workers` translate these themselves.
    # Rows that cannot be read from here may have no agent_name, and then their tools would never be called.
    return change.key != MULTI_TURN or not _rows_name_their_loop(state)


def _was_missed(state: TranslationState, key: str) -> bool:
    before = TranslationState(state.given, None, state.target).value(key)
    is_our_engine = before is None and state.value(key) in map(engine_module, CHECKPOINT_ENGINES)
    if key.endswith("._target_") or key == EXTERNAL_MODULES or is_our_engine:
        return False  # The program may import the engine by itself.
    return bool(before != state.value(key))


def _rows_name_their_loop(state: TranslationState) -> bool:
    """Whether the training rows have an `agent_name`. False if that cannot be seen from here."""
    files = state.value("data.train_files")
    if not files or state.value("data.custom_cls.path"):
        return False
    try:
        from pyarrow.parquet import read_schema

        paths = [
            Path(file).expanduser().resolve(strict=True) for file in ([files] if isinstance(files, str) else files)
        ]
        return any("agent_name" in read_schema(path).names for path in paths)
    except (ImportError, OSError, TypeError, ValueError):
        return False  # a remote file, or another format


def _misread_models(state: TranslationState) -> Iterator[str]:
    """transformers 5 saves the rotary base only inside `rope_parameters`, which 4 does not look at."""
    for key, overridden in _MODEL_PATHS.items():
        folder = state.value(key)
        if not isinstance(folder, str) or is_unused_model(state, key) or state.value(f"{overridden}.rope_theta"):
            continue
        file = Path(folder, "config.json").expanduser()
        if _has_only_new_rope(file) and older_than("transformers", 5):
            yield (
                f"{key}: transformers 5 saved {file}, and transformers 4 ignores its rope_parameters. "
                "The model would run with the default rope_theta. Copy rope_theta, and any scaling as "
                "rope_scaling, out of rope_parameters in that file."
            )


def _has_only_new_rope(file: Path) -> bool:
    try:
        saved = json.loads(file.read_bytes())
        parts = (saved, saved.get("text_config") or {})
        return any(part.get("rope_parameters") and "rope_theta" not in part for part in parts)
    except (OSError, ValueError, AttributeError):
        return False  # a hub name, or a fault that loading the model reports
