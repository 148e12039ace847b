"""Uses of transformers 4 that fail, or mean something else, on the releases of verl that need transformers 5."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from verl_compat.catalog import KNOWN_RELEASES
from verl_compat.catalog.decisions import GONE_METHODS, GONE_NAMES
from verl_compat.catalog.source import decode
from verl_compat.check.python.values import last_name

if TYPE_CHECKING:
    from verl_compat.check.python.context import Context, Located

WATCHED = frozenset([*GONE_NAMES, *GONE_METHODS, "apply_chat_template", "rope_theta"])

_TEMPLATE_CALL = re.compile(rb"tokenizer\.apply_chat_template\(((?:[^()]|\([^()]*\))*)")
_IS_AWARE = re.compile(r"transformers(?:\.__version__|_version|\W\))|normalize_token_ids|BatchEncoding|rope_parameters")


def may_break(data: bytes) -> bool:
    """Whether a file that never mentions verl is worth parsing for this."""
    calls = _TEMPLATE_CALL.findall(data) if b"apply_chat_template(" in data else ()
    names = (*GONE_NAMES, *GONE_METHODS, ".rope_theta") if b"transformers" in data else ()
    is_used = any(map(_may_tokenize, calls)) or any(name.encode() in data for name in names)
    return is_used and not _IS_AWARE.search(decode(data))


def _may_tokenize(arguments: bytes) -> bool:
    is_open = b"tokenize=True" in arguments or not re.search(rb"\btokenize=|,\s*\*\*", arguments)
    return is_open and b"return_dict" not in arguments


def check_name(context: Context, node: Located, name: str) -> None:
    if name in GONE_NAMES:
        _report(context, node, name, f"transformers has no `{name}`", f"Use {GONE_NAMES[name]}.", "ImportError")


def check_attribute(context: Context, node: ast.Attribute) -> None:
    owner, name = last_name(node.value).lower(), node.attr
    if owner == "transformers" and name in GONE_NAMES:
        _report(context, node, name, f"transformers has no `{name}`", f"Use {GONE_NAMES[name]}.", "AttributeError")
    elif "tokenizer" in owner and name in GONE_METHODS:
        _report(context, node, name, f"A fast tokenizer has no `{name}`", GONE_METHODS[name], "AttributeError")
    elif name == "rope_theta" and owner.endswith("config") and isinstance(node.ctx, ast.Load):
        if context.project.has_field(name):
            return
        advice = 'Read rope_parameters["rope_theta"] where the config has rope_parameters.'
        _report(context, node, name, "A model's config has no `rope_theta`", advice, "AttributeError")


def check_template(context: Context, call: ast.Call) -> None:
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    tokenizes = ast.unparse(given["tokenize"]) == "True" if "tokenize" in given else None not in given
    is_tokenizers = isinstance(call.func, ast.Attribute) and "tokenizer" in last_name(call.func.value).lower()
    if is_tokenizers and tokenizes and "return_dict" not in given:
        problem = "`apply_chat_template` returns a dict in place of the token ids"
        _report(context, call, "apply_chat_template", problem, "Pass return_dict=False.", None)


def _report(context: Context, node: Located, name: str, problem: str, advice: str, raises: str | None) -> None:
    if not _IS_AWARE.search(context.source.text):
        from verl_compat.catalog import neighbours  # here, since it is slow to load

        needing = [release for release in KNOWN_RELEASES if not neighbours.allows(release, "transformers", "4.57.6")]
        advice = f"These releases need transformers 5. {advice}"
        context.report("transformers", node, f"transformers.{name}", needing, problem, advice, raises=raises)
