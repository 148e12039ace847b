"""Takes out the settings that the target has no place for."""

from __future__ import annotations

from verl_compat.catalog import config_keys, span
from verl_compat.catalog.config_keys import releases_with
from verl_compat.config.decisions import ACTOR, ASYNC_SECTIONS, CONVERTED, GONE, Gone, is_always_read
from verl_compat.config.moves import home
from verl_compat.config.schema import Schema, backend_of
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import lineage
from verl_compat.config.typos import suggestion
from verl_compat.installed import lookup
from verl_compat.installed.detection import detect

_GONE = {decision.key: decision for decision in GONE}


def gone_decision(key: str) -> Gone | None:
    return next((_GONE[name] for name in lineage(key) if name in _GONE), None)


def is_class_name(key: str, value: object) -> bool:
    """Whether this names one of verl's own dataclasses, which is the release's business and not a setting."""
    return key.endswith("._target_") and isinstance(value, str) and (not value or value.startswith("verl."))


def remove_settings(state: TranslationState) -> None:
    for key in list(state.values):
        if key in state.values and not state.target.declares(key) and not _has_place(state, key):
            _remove(state, key)


def take_class_names(state: TranslationState) -> dict[str, str]:
    return {key: state.values.pop(key) for key, value in state.given.items() if is_class_name(key, value)}


def restore_class_names(state: TranslationState, taken: dict[str, str]) -> None:
    """Gives each section that named its dataclass the target's name for it."""
    filled = {section for key in state.values if taken for section in lineage(key)}
    for key, name in taken.items():
        new = key if key in state.target.defaults else home(key, state.target)
        is_extra = key not in config_keys.all_keys() or state.target.is_free_form(key)
        if new in state.target.defaults:
            state.write(new, state.target.defaults[new], key)
            if (new, state.values[new]) != (key, name):
                state.report(key, "moved", f"is {new}={state.values[new]} in verl {state.target.release}.", to=(new,))
        elif name and is_extra and new.rpartition(".")[0] in filled:
            state.write(new, name, key)
        else:
            state.report(key, "removed", f"does not exist in verl {state.target.release}.")


def _has_place(state: TranslationState, key: str) -> bool:
    target = state.target
    if target.is_free_form(key):
        return True
    is_stale = bool(releases_with(state.origin(key))) and target.release not in releases_with(key)
    if is_stale and state.values[key] is None and key not in state.explicit:
        return False  # Code that reads an optional key would take the null for its value.
    if key.startswith("checkpoint_engine.") or is_always_read(key):
        return True
    if key.startswith(ASYNC_SECTIONS) and not gone_decision(key):
        # Our own separate mode reads these sections on releases that have no fully async config.
        nearest = target.release if target.meets("0.7.1-") else "0.7.1"
        return not releases_with(key) or key in config_keys.defaults(nearest)
    if decision := gone_decision(key) or gone_decision(state.origin(key)):
        return target.meets(decision.still_read)
    if field := target.field(key):
        return _dataclass_takes(state, *field)
    if key in config_keys.defaults(target.release):
        return backend_of(key) in (None, target.backend)
    # What the source's YAML lacks is the project's own key, whatever other releases call so.
    known = state.source.defaults if state.source else config_keys.all_keys()
    return not any(name in known for name in (*lineage(key), state.origin(key)))


def _dataclass_takes(state: TranslationState, section: str, name: str) -> bool:
    target = state.target
    class_path = state.given.get(f"{section}._target_", "")
    if not is_class_name(f"{section}._target_", class_path):
        return True
    if target.composed is not None and str(detect().version) != target.release:
        return _installed_dataclass_takes(target, section, name)  # A checkout is only like the catalogued release.
    releases = target.releases_taking(section, name)
    if target.release in releases:
        return True
    key = f"{section}.{name}"
    if releases or key in config_keys.all_keys() or key in config_keys.sections():
        return target.composed is None and target.backend not in ("fsdp", "megatron")
    if target.composed is None:
        return True  # The project's own key, which only `build` must keep from verl's dataclass.
    return _installed_dataclass_takes(target, section, name)


def _installed_dataclass_takes(target: Schema, section: str, name: str) -> bool:
    module, _, dataclass = target.defaults[f"{section}._target_"].rpartition(".")
    return lookup.exists(f"{module}:{dataclass}.{name}")


def _remove(state: TranslationState, key: str) -> None:
    target, value = state.target, state.value(key)
    decision = gone_decision(key) or gone_decision(state.origin(key))
    # A null says nothing, unless it switches off what is on by default.
    is_empty = value in (None, {}, []) and not releases_with(state.origin(key))
    harmless = is_empty or state.is_default(key) or bool(decision and _is_harmless(decision, value))
    if key == "model_engine":
        harmless = value == "dp" or f"{ACTOR}._target_" in state.given  # A whole config needs no group.
    field = target.field(key)
    if key != "model_engine" and is_other_backends(key, target):
        harmless = harmless or backend_of(key) is not None
        text = f"is not in the {target.backend} config of verl {target.release}."
    elif decision or releases_with(key) or (field and target.releases_taking(*field)):
        having = releases_with(key, target.backend)
        elsewhere = span(having or releases_with(key) or (target.releases_taking(*field) if field else ()))
        advice = decision.advice if decision else CONVERTED.get(key, f"It is in {elsewhere}.")
        if (successor := home(key, target)) != key and target.declares(successor):
            advice = f"Set {successor}, whose values have other names."
        text = f"does not exist in verl {target.release}. {advice}"
    elif field:
        text = f"is rejected by the dataclass of {field[0]} in verl {target.release}. "
        text += f"{suggestion(key, target)} Keep your own keys in a section of your own."
    else:
        text = f"does not exist in verl {target.release}."
    state.retract_move(key)
    state.report(key, "removed", text, lost=not harmless)
    state.drop(key)


def _is_harmless(decision: Gone, value: object) -> bool:
    return ... in decision.harmless or value in decision.harmless


def is_other_backends(key: str, target: Schema) -> bool:
    """Whether ``key`` is one that this backend has had in no release, and another has."""
    if backend_of(key) not in (None, target.backend):
        return True
    return key in config_keys.all_keys() and not releases_with(key, target.backend)
