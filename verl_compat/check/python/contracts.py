"""Things that keep their name while their contract changes. These need a person, so most are warnings."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import cache, partial

from verl_compat.catalog import KNOWN_RELEASES, decisions, span, usage
from verl_compat.catalog.releases import LEGACY_WORKERS, read_ranges
from verl_compat.check.absence import dotted
from verl_compat.check.python import guards
from verl_compat.check.python.context import Context
from verl_compat.check.python.values import Instance, Named, Ours, Returned, Values, last_name, named

_SEPARATION = "verl.experimental.separation.utils"
_FREE_PORT = ("verl.utils.net_utils:get_free_port", "get_free_port")
_ROLE_MAPPING = (f"{_SEPARATION}:create_role_worker_mapping", "create_role_worker_mapping")
_FOLLOWED = {*_FREE_PORT, *_ROLE_MAPPING}
_TAKE_CONFIG = ("verl.trainer.ppo.utils:need_reference_policy", "verl.trainer.ppo.utils:need_reward_model")

#: The names of a worker group, of a dict or a list of them, and of what makes either.
_GROUP = re.compile(r"((^|_)(wg|worker_group)(s|_dict|_cls)?|WorkerGroup)$")
_GIVES_GROUPS = ("get", "pop", "values", "items", "spawn")
_BATCH_RPCS = ("compute_log_prob", "compute_ref_log_prob", "compute_values", "update_actor", "update_critic")
_DATAPROTO_PARTS = ("batch", "meta_info", "non_tensor_batch")
_WORKERS = "verl_compat.Workers and verl_compat.Rollout drive the workers of every release."
_SYNC = "A checkpoint engine sends the weights. verl_compat.Rollout.sync_weights works on every release."


def note_on_member(class_path: str, name: str) -> str:
    return decisions.ADVICE.get(f"{class_path.partition(':')[2]}.{name}", "")


def check_use(context: Context, node: ast.expr, things: Values) -> None:
    """Warns if the code runs both before and after a release that changed what it calls or inherits from."""
    used = {release: thing for release, thing in things.items() if isinstance(thing, Named)}
    for path in {thing.symbol.path for thing in used.values()}:
        for decision in _changes().get(path, ()):
            takes_either = path in _TAKE_CONFIG
            if takes_either and isinstance(node, ast.Call) and _check_config_or_roles(context, node, used, decision):
                continue
            later = _from(decision.release, context.live.intersection(used))
            if later and later != context.live.intersection(used) and not _is_keywords_only(node, decision):
                subject = dotted(path)
                context.report(
                    "changed-contract", node, subject, later, f"`{subject}` behaves differently", str(decision)
                )


def check_call(context: Context, call: ast.Call, origin: str, release: str) -> None:
    """The role helpers of the separate trainer, whose faults show only far from the call."""
    if not origin.startswith(_SEPARATION):
        return
    subject = dotted(origin)
    ours = f"verl_compat.{origin.partition(':')[2]}"
    if origin == f"{_SEPARATION}:create_resource_pool_manager" and any(map(_is_rollout_role, ast.walk(call))):
        problem = f"`{subject}` builds no pool for Role.Rollout"
        context.report("changed-contract", call, subject, [release], problem, f"{ours} does.")
    if origin == _ROLE_MAPPING[0] and release in read_ranges(LEGACY_WORKERS):
        problem = f"`{subject}` raises unless trainer.use_legacy_worker_impl=disable"
        context.report("changed-contract", call, subject, [release], problem, f"{ours} sets that key.")


def origin_of(thing: object) -> str | None:
    """The name under which the result of calling ``thing`` is followed."""
    origin = thing.symbol.path if isinstance(thing, Named) else thing.name if isinstance(thing, Ours) else None
    return origin if origin in _FOLLOWED else None


def unpack(context: Context, targets: list[ast.expr], results: Values) -> Values:
    """Looks at ``first, second = result``, and gives what ``first`` is."""
    first = {}
    is_kept = len(targets) == 2 and not (isinstance(targets[1], ast.Name) and targets[1].id.startswith("_"))
    for release, result in results.items():
        if not isinstance(result, Returned) or len(targets) != 2:
            continue
        if result.origin in _ROLE_MAPPING:
            first[release] = result
        elif result.origin in _FREE_PORT and len(result.call.args + result.call.keywords) == 1 and is_kept:
            problem = "`get_free_port` returns None in place of the socket"
            advice = "Pass with_alive_sock=True to keep the port held, as it was up to 0.7.0."
            context.report("changed-contract", result.call, dotted(_FREE_PORT[0]), [release], problem, advice)
    return first


def check_subscript(context: Context, node: ast.Subscript, owners: Values) -> None:
    if isinstance(node.ctx, ast.Load) and _is_rollout_role(node.slice):
        releases = [r for r, thing in owners.items() if isinstance(thing, Returned) and thing.origin in _ROLE_MAPPING]
        problem = "`create_role_worker_mapping` gives no worker for Role.Rollout"
        advice = "Rollout runs as servers, which verl_compat.Rollout.create starts."
        context.report("changed-contract", node, dotted(_ROLE_MAPPING[0]), releases, problem, advice)


@cache
def worker_methods() -> frozenset[str]:
    return frozenset(decisions.RECIPE_RPCS).union(*map(usage.rpcs, KNOWN_RELEASES))


def is_group(context: Context, node: ast.expr, depth: int = 3) -> bool:
    """Whether it is a worker group or holds some: by its name, or by all that the file gives to that name."""
    match node:
        case ast.Subscript(holder):
            return is_group(context, holder, depth)
        case ast.Call(ast.Attribute(holder, name)) if name in _GIVES_GROUPS:
            return is_group(context, holder, depth)
        case ast.Dict(_, items) | ast.List(items) | ast.Tuple(items):
            return any(is_group(context, item, depth) for item in items)
        case ast.Name() | ast.Attribute() if depth and not _GROUP.search(last_name(node)):
            given = [value for value in context.assigned.get(last_name(node), ())[:8] if not _is_empty(value)]
            return bool(given) and all(is_group(context, value, depth - 1) for value in given)
    return bool(_GROUP.search(last_name(node)))


def _is_empty(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or getattr(node, "keys", None) == [] or getattr(node, "elts", None) == []


def having_rpc(name: str, live: frozenset[str]) -> Values:
    """What ``hasattr(worker_group, name)`` says. Which workers the group holds is unknown, so only a no is certain."""
    true = frozenset(release for release in live if name in usage.rpcs(release))
    return guards.answer(true, live, live)


def check_rpc(context: Context, call: ast.Call, name: str, arguments: list[Values]) -> Values:
    """A call on a worker group, whose methods are those of its workers."""
    present = [release for release in KNOWN_RELEASES if name in usage.rpcs(release)]
    missing = context.live.difference(present)
    if missing and not any(named(f"verl.single_controller.ray.base:RayWorkerGroup.{name}", r) for r in missing):
        context.report(
            "missing-member",
            call,
            name,
            missing,
            f"None of verl's workers has `{name}`",
            f"It is in {span(present)}. {_WORKERS}" if present else f"No released wheel has it. {_SYNC}",
            raises="AttributeError",
            unless=lambda: context.project.registers(name),
        )
    if name not in _BATCH_RPCS:
        return {}
    result = dict.fromkeys(present, Returned(name, call))
    if any(_is_dataproto(thing) for values in arguments[:1] for thing in values.values()):
        check_result(context, result, "batch")
    return result


def check_result(context: Context, results: Values, attribute: str) -> None:
    """A worker's result that is used as a DataProto."""
    for release, result in results.items() if attribute in _DATAPROTO_PARTS else ():
        is_batch = isinstance(result, Returned) and result.origin in _BATCH_RPCS
        if is_batch and release not in read_ranges(LEGACY_WORKERS):
            name = result.origin
            context.report(
                "changed-contract",
                result.call,
                name,
                [release],
                f"`{name}` of verl's workers takes and returns an unpadded TensorDict, not a DataProto,",
                "verl_compat.Workers takes a DataProto on every release.",
                unless=partial(context.project.registers, name),
            )


@cache
def _changes() -> dict[str, list[decisions.Decision]]:
    changes: dict[str, list[decisions.Decision]] = {}
    for row in decisions.rows().values():
        if row.kind == "changed" and row.successor is None:
            changes.setdefault(row.path, []).append(row)
    return changes


def _from(first: str, releases: Iterable[str]) -> frozenset[str]:
    return read_ranges(f"{first}-").intersection(releases)


def _check_config_or_roles(context: Context, call: ast.Call, used: Values, decision: decisions.Decision) -> bool:
    """Names the releases that want the other argument. False if the argument's name does not tell which it is."""
    name = last_name(call.args[0]).lower() if call.args else ""
    later = _from(decision.release, used)
    if "config" in name or "cfg" in name:
        failing, wanted = set(used) - later, "the role mapping, not the config,"
    elif "mapping" in name or "role" in name:
        failing, wanted = set(later), "the config, not the role mapping,"
    else:
        return False
    subject = dotted(decision.path)
    context.report("changed-contract", call, subject, failing, f"`{subject}` takes {wanted}", str(decision))
    return True


def _is_keywords_only(node: ast.expr, decision: decisions.Decision) -> bool:
    return decision.same_by_keyword and isinstance(node, ast.Call) and len(node.args) <= 1


def _is_rollout_role(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "Rollout" and last_name(node.value) == "Role"


def _is_dataproto(thing: object) -> bool:
    return isinstance(thing, Instance) and isinstance(thing.of, Named) and thing.of.path.endswith(":DataProto")
