"""Settings that Python code writes out: overrides in strings, nested dicts, and stores into a config."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress

from verl_compat.catalog import config_keys
from verl_compat.catalog.source import decode
from verl_compat.check.findings import Source
from verl_compat.check.python.context import Context
from verl_compat.check.python.values import last_name, text_of

#: Other tools have a `trainer` and a `data` section too.
_OWN_SECTIONS = ("actor_rollout_ref", "custom_reward_function")
_SECTIONS = (*_OWN_SECTIONS, "critic", "reward_model")
_ONLY_VERL = f"(?:{'|'.join(_OWN_SECTIONS)})"
_SECTION = re.compile(rf"{_ONLY_VERL}(\.[\w.]+)?")
_STORE = re.compile(rf"(?:config|cfg|conf)\.({_ONLY_VERL}\.[\w.]+)$")
_LAUNCH = re.compile(r"-m\s+(verl\.[\w.]+)|(?<!\S)[+~\"']*(\w+\.[\w.]+)=")
# Each begins with a literal, which `re` finds fast.
_MODULE_SIGN = re.compile(r"""-m["',\s]+verl\.""")
_OVERRIDE_SIGNS = [re.compile(rf"{name}\.[\w.]+=") for name in _SECTIONS]
_DICT_SIGNS = [re.compile(rf"""{name}(?:[\w.]*["']\s*:|=(?:dict\(|\{{)|\.[\w.]+ = )""") for name in _OWN_SECTIONS]


def may_have(data: bytes) -> bool:
    """For a file that never mentions verl."""
    text = decode(data) if any(name.encode() in data for name in _SECTIONS) else ""
    return has_dicts(text) or bool(_signs_of_launches(text))


def has_dicts(text: str) -> bool:
    """Code that uses verl_compat most likely hands its settings to it, in any release's spelling."""
    return any(sign.search(text) for sign in _DICT_SIGNS) and "verl_compat" not in text


def _signs_of_launches(text: str) -> list[int]:
    return [match.start() for sign in (_MODULE_SIGN, *_OVERRIDE_SIGNS) for match in sign.finditer(text)]


def check_launches(context: Context) -> None:
    """Which job gets these strings is not followed, so the first of each statement is listed as unchecked."""
    lines = sorted(map(context.source.line_at, _signs_of_launches(context.source.text)))
    takes_keys = "verl_compat" not in context.source.text
    for statement in context.statements() if lines else ():
        if bisect_left(lines, statement.lineno) == bisect_right(lines, statement.end_lineno or 0) or _only_says(
            statement
        ):
            continue
        parts = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem))
        for node in (node for part in parts for node in ast.walk(part) if isinstance(node, ast.expr)):
            texts = list(map(text_of, node.elts)) if isinstance(node, ast.List | ast.Tuple) else [text_of(node)]
            matches = _LAUNCH.finditer(" ".join(texts))
            found = next((one for one in matches if one[1] or (takes_keys and config_keys.is_only_verl(one[2]))), None)
            if found and not (found[1] and texts[-2:] == ["-m", found[1]]):
                problem = f"The arguments of {found[1] or 'this job'} were not checked: Python code puts them together"
                context.unchecked(node, found[1] or found[2], problem)
                break


def _only_says(node: ast.stmt) -> bool:
    """A docstring or a message."""
    call = node.value if isinstance(node, ast.Expr) else None
    starts_something = isinstance(call, ast.Call) and not re.search(r"print|log|warn", ast.unparse(call.func))
    return isinstance(node, ast.Expr | ast.Raise | ast.Assert) and not starts_something


def check_dict(context: Context, node: ast.Dict | ast.Call) -> None:
    """A dict that is written as a config of verl's, or as a part of one at its top."""
    is_config = any(_SECTION.fullmatch(name) and ("." in name or _items(value)) for name, _, value in _items(node))
    if is_config and node not in context.judged:
        context.judged.update(ast.walk(node))
        _judge(context, list(_leaves(node, "")))


def check_store(context: Context, target: ast.Attribute, value: ast.expr) -> None:
    found = _STORE.search(context.source.line(target.lineno), target.col_offset, target.end_col_offset or 0)
    if found and found[1] not in config_keys.sections():
        _judge(context, [(found[1], target, value)])


def _items(node: ast.expr) -> list[tuple[str, ast.expr, ast.expr]]:
    """The name, the place and the value of each."""
    if isinstance(node, ast.Dict):
        return [(text_of(key), key, value) for key, value in zip(node.keys, node.values, strict=True) if key]
    is_dict = isinstance(node, ast.Call) and last_name(node) == "dict"
    return [(word.arg, word.value, word.value) for word in getattr(node, "keywords", ()) if is_dict and word.arg]


def _leaves(node: ast.expr, prefix: str) -> Iterator[tuple[str, ast.expr, ast.expr]]:
    for name, place, value in _items(node):
        key = prefix + name.lstrip("+")
        if _items(value):
            yield from _leaves(value, f"{key}.")
        elif key.partition(".")[0] in config_keys.sections() and key not in config_keys.sections() and name:
            yield key, place, value


def _judge(context: Context, leaves: list[tuple[str, ast.expr, ast.expr]]) -> None:
    """As the same keys are judged in a YAML file."""
    from verl_compat.check.launch import faults, keys  # here, since they load the translator

    places, settings = {}, []
    for key, place, node in leaves:
        value: object = keys.UNKNOWN
        with suppress(ValueError, TypeError):
            value = ast.literal_eval(node)
        places[key] = place
        settings.append(keys.Setting(key, value, 0))
    scratch = Source(context.source.path, "\n")
    launch = keys.Launch(settings, context.live, migrates_reward=True, may_rewrite=False)
    keys.judge(scratch, context.task, launch)
    faults.check_settings(scratch, launch)
    for one in scratch.findings:
        context.report(one.rule, places[one.subject], one.subject, one.fails_on, one.problem, one.advice)
