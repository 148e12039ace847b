"""Training loops that a project has written out, and what later releases no longer do for them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from verl_compat.catalog import KNOWN_RELEASES, span, usage
from verl_compat.check.python.context import Context
from verl_compat.check.python.values import Function, OwnClass, ancestry, last_name, named, text_of

_TRAINER = "verl.trainer.ppo.ray_trainer:RayPPOTrainer"
_MANAGER = "verl.experimental.agent_loop.agent_loop:AgentLoopManager"
_SYNCS = re.compile(r"\.\w*(?:update_weights|sync_weights|sync_rollout_weights|wake_up)\w*(?:\.remote)?\(")
_UPDATES = re.compile(r"\.\w*update_actor\w*\(")


def check(context: Context, own: OwnClass, method: Function) -> None:
    """Looks at a method of a class that may be a trainer."""
    source = context.source
    text = source.text[source.line_starts[method.lineno - 1] : context.offset(method.end_lineno or 1, 0)]
    text += source.line(method.end_lineno or 1)
    if "generate_sequences" not in text and "from_single_dict" not in text:
        return
    releases = [release for release in own.live if _is_trainer(own, release)]
    calls = [node for node in ast.walk(method) if isinstance(node, ast.Call)] if releases else []
    if _UPDATES.search(text) and not _SYNCS.search(source.text):
        _check_sync(context, calls, releases)
    if calls and not context.project.mentions("def __getitem__"):
        for node, field in _fields_of_fresh_batches(method):
            having = [release for release in KNOWN_RELEASES if field in usage.row_fields(release)]
            if having:
                problem = f"verl's dataset gives no `{field}`"
                advice = f"It does on {span(having)}. Later the agent loop tokenizes the row's raw_prompt."
                context.report("broken-contract", node, field, set(releases) - set(having), problem, advice)


def _is_trainer(own: OwnClass, release: str) -> bool:
    return any(found.path == _TRAINER for base in own.verl_bases(release) for found in ancestry(base.symbol, release))


def _check_sync(context: Context, calls: list[ast.Call], releases: list[str]) -> None:
    """The manager used to wake the servers, and so load the weights, at each call."""
    for call in calls:
        if last_name(call) == "generate_sequences" and "manager" in ast.unparse(call.func):
            context.report(
                "broken-contract",
                call,
                "generate_sequences",
                [release for release in releases if not named(f"{_MANAGER}.wake_up", release)],
                "This loop never sends the new weights to the rollout, so it trains on stale samples",
                "Call self.checkpoint_manager.update_weights(self.global_steps) before the first step and after each "
                "update. verl_compat.Rollout.sync_weights works on every release.",
            )
            return


def _fields_of_fresh_batches(method: Function) -> Iterator[tuple[ast.expr, str]]:
    """The fields that are taken from a batch between the data loader and the first thing that adds to it."""
    nodes = sorted(
        (node for node in ast.walk(method) if isinstance(node, ast.stmt | ast.expr)),
        key=lambda node: (node.end_lineno or 0, node.end_col_offset or 0, isinstance(node, ast.stmt)),
    )
    rows = {last_name(n.target) for n in nodes if isinstance(n, ast.For) and "dataloader" in ast.unparse(n.iter)}
    fresh: set[str] = set()
    lists: dict[str, ast.expr] = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                lists[name] = value
                is_loaded = last_name(value) == "from_single_dict" and isinstance(value, ast.Call)
                if is_loaded and isinstance(value, ast.Call) and value.args and last_name(value.args[0]) in rows:
                    fresh.add(name)
                elif last_name(value) != "repeat":
                    fresh.discard(name)
            case ast.Call(ast.Attribute(ast.Name(name), "union" | "update")):
                fresh.discard(name)
            case ast.Subscript(ast.Attribute(ast.Name(name), "batch"), key, ast.Load()) if name in fresh:
                yield node, text_of(key)
            case ast.Call(ast.Attribute(ast.Name(name), "pop"), arguments, keywords) if name in fresh:
                for given in (*arguments, *(keyword.value for keyword in keywords)):
                    listed = lists.get(given.id) if isinstance(given, ast.Name) else given
                    yield from ((item, text_of(item)) for item in getattr(listed, "elts", ()))
