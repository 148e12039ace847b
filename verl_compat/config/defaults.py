"""Reports, and on request pins, the defaults that differ between the source and the target."""

from __future__ import annotations

from collections import ChainMap

from verl_compat.config.conversions import IS, OLD_VETO
from verl_compat.config.interpolation import has_reference, resolve
from verl_compat.config.moves import home, spellings
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import lineage
from verl_compat.config.verdicts import CONVERTED, RISKY_DEFAULTS, SAME_DEFAULTS, VALUES


def compare_defaults(state: TranslationState, source: Schema | None, pin: bool | None) -> None:
    """With None for ``pin``, it pins all but the `RISKY_DEFAULTS`."""
    target = state.target
    if source is None or source.release == target.release:
        return
    before = ChainMap(state.given, source.defaults)  # type: ignore[arg-type]
    for key, default in source.defaults.items():
        new = home(key, target)
        if new not in target.defaults or target.defaults[new] == default or home(key, source) != key:
            continue
        if key in SAME_DEFAULTS or key in CONVERTED or key.endswith("._target_") or default == "???":
            continue
        if key == OLD_VETO and not state.value(IS):
            continue  # 0.6.0 vetoes only with importance sampling.
        names = spellings(key)
        if any(name in state.values for name in lineage(new)) or any(name.words for name in names):
            continue
        old_value, new_value = resolve(key, before), state.value(new)
        if old_value == new_value or has_reference(old_value) or has_reference(new_value):
            continue
        text = f"defaults to {old_value!r} in verl {source.release} and to {new_value!r} in {target.release}."
        allowed = all(target.meets(v.works) for v in VALUES if v.key == new and old_value in v.values)
        is_safe = all(target.meets(where) for end, where in RISKY_DEFAULTS.items() if key.endswith(end))
        if allowed and (is_safe if pin is None else pin):
            state.write(new, old_value, key)
            state.report(key, "default", f"{text} It is pinned to {old_value!r}.", to=(new,))
        else:
            state.report(key, "default", f"{text} The old value is not allowed there." if pin else text)
