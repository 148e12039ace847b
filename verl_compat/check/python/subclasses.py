"""What verl expects of the project's code that it calls: subclasses of its own classes, and what is registered."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import lru_cache, partial

from verl_compat.catalog import KNOWN_RELEASES, config_keys, decisions, history, span, usage
from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.source import function_spec
from verl_compat.check.absence import dotted, stable_name
from verl_compat.check.python import contracts
from verl_compat.check.python.context import Context
from verl_compat.check.python.signatures import Signature, arguments_of, mismatch, parse_spec, signature_of
from verl_compat.check.python.values import (
    Function,
    Named,
    OwnClass,
    Values,
    ancestry,
    child,
    last_name,
    named,
    text_of,
)

_NAMED_ATTRIBUTES = 16
#: Decorators that leave a method's parameters as they are written.
_TRANSPARENT = {"abstractmethod", "auto_await", "classmethod", "override", "register", "staticmethod"}
_MANAGER = "verl.experimental.agent_loop.agent_loop:AgentLoopManager"
_SYNCS = re.compile(r"\.\w*(?:update_weights|sync_weights|sync_rollout_weights|wake_up)\w*(?:\.remote)?\(")
_UPDATES = re.compile(r"\.\w*update_actor\w*\(")
_OLD_REGISTRY = "verl.workers.reward_manager.registry:register"


def check_base(context: Context, node: ast.expr, bases: Values) -> None:
    contracts.check_use(context, node, bases)
    refuse_actor(context, node, bases, "cannot be subclassed")


def refuse_actor(context: Context, node: ast.expr, classes: Values, consequence: str) -> None:
    for release, thing in classes.items():
        if isinstance(thing, Named) and thing.symbol.kind == "actor":
            plain = stable_name(thing.path) or (thing.path.endswith(":TaskRunner") and "TaskRunner")
            advice = f"The plain class is {f'verl_compat.{plain}' if plain else 'its __ray_actor_class__'}."
            problem = f"`{dotted(thing.path)}` is a Ray actor class, which {consequence},"
            context.report("ray-actor", node, dotted(thing.path), [release], problem, advice, raises="TypeError")


def check_construction(context: Context, call: ast.Call, own: OwnClass, release: str) -> None:
    """A call of the project's class, whose arguments go on to a constructor of verl's."""
    count, keywords, is_complete = arguments_of(call)
    for base in own.lineage(release):
        if base is None:
            return
        if isinstance(base, Named):
            signature = signature_of(base, release)
            if signature and (fault := mismatch(signature, count, keywords, is_complete)):
                subject, advice = dotted(base.path), contracts.note_on_member(base.path, "__init__")
                problem = f"`{subject}`, to which `{own.node.name}` hands the arguments, {fault}"
                context.report("call-arguments", call, subject, [release], problem, advice, raises="TypeError")
            return
        if any(last_name(decorator) not in ("remote", "register") for decorator in base.node.decorator_list):
            return  # such as dataclass, which writes a constructor
        if "__init__" in base.members.names:
            if base.keeps is None:
                return
            keywords, count, is_complete = tuple(word for word in keywords if word not in base.keeps), 0, False


def kept_arguments(constructor: Function) -> set[str] | None:
    """The parameters that a constructor takes for itself, if it hands all other keywords on as they are."""
    rest = constructor.args.kwarg
    nodes = list(ast.walk(constructor)) if rest else []
    uses = [node for node in nodes if isinstance(node, ast.Name) and rest and node.id == rest.arg]
    calls = (node for node in nodes if isinstance(node, ast.Call) and last_name(node) == "__init__")
    if len(uses) == 1 and any(keyword.value is uses[0] for call in calls for keyword in call.keywords):
        return {parameter.arg for parameter in (*constructor.args.args, *constructor.args.kwonlyargs)}
    return None


def check_class(context: Context, own: OwnClass) -> None:
    """Runs when the whole file has been read."""
    bases = {release: list(own.verl_bases(release)) for release in own.live}
    if not any(bases.values()):
        return
    for method in own.node.body:
        if not isinstance(method, Function):
            continue
        context.live, context.statement_line = own.live, method.lineno
        _check_text(context, own, method)
        if method.name == "__init__":
            _check_constructor(context, own, method, bases)
        elif not method.name.startswith("__"):
            for release in own.live if _has_changed(method.name, bases) else ():
                _check_override(context, own, method, bases[release], release)


def _has_changed(name: str, bases: dict[str, list[Named]]) -> bool:
    """Whether verl has ever called a method of this name in a way that changed, or a base once had one."""
    noted = (contracts.note_on_member(base.path, name) for found in bases.values() for base in found)
    return usage.is_called_differently(name) or any(noted)


def _check_override(context: Context, own: OwnClass, method: Function, bases: list[Named], release: str) -> None:
    name = method.name
    paths = [child(base, name) for base in bases]
    inherited = next(filter(None, (named(path, release) for path in paths)), None)
    calls = list(_calls_reaching(own, name, bases, release))
    if inherited and calls:
        _check_arguments(context, method, inherited, calls, release)
    elif any(last_name(decorator) == "register" for decorator in method.decorator_list) and not inherited:
        _check_offered(context, method, release)
    if not (inherited and calls) and not any(call.caller for call in calls):
        for path in paths:
            _check_still_called(context, own, method, path, release, is_inherited=inherited is not None)


def _check_offered(context: Context, method: Function, release: str) -> None:
    """A worker's own method, which verl calls by name on the whole group."""
    name, offered = method.name, _signature(method)

    def faults(release: str) -> list[str | None]:
        calls = usage.sent_to_workers(name, release)
        return [mismatch(offered, call.positional, call.keywords, False) for call in calls] if offered else []

    # The side that receives weights has a method of the same name, which gets fewer keywords.
    is_called_by_verl = any(found and not any(found) for found in map(faults, KNOWN_RELEASES))
    is_called_by_verl &= "receive_weights" not in "".join(
        map(context.source.line, range(method.lineno, method.end_lineno or 0))
    )
    if is_called_by_verl and (fault := next(filter(None, faults(release)), None)):
        keywords = max((call.keywords for call in usage.sent_to_workers(name, release)), key=len)
        problem = f"This worker's `{name}` {fault}, so verl's call fails"
        context.report("override-arguments", method, name, [release], problem, f"verl passes {', '.join(keywords)}.")


def _calls_reaching(own: OwnClass, name: str, bases: list[Named], release: str) -> Iterator[usage.Call]:
    """verl's calls of a method of this name, less those that other classes make on themselves."""
    for call in usage.calls(name, release):
        caller = call.caller.partition(".")[2]
        if not caller:
            yield call
        elif caller not in own.members.names or caller in own.super_calls:
            ancestors = (ancestor for base in bases for ancestor in ancestry(base.symbol, release))
            if any(f"{ancestor.path}.{caller}".endswith(f":{call.caller}") for ancestor in ancestors):
                yield call


def _check_arguments(
    context: Context, method: Function, inherited: Named, calls: list[usage.Call], release: str
) -> None:
    base, override = signature_of(inherited._replace(bound=True), release), _signature(method)
    if base is None or override is None:
        return
    for call in calls:
        # A call on some other object counts only if it fits the inherited method, by name or by position.
        fits = set(call.keywords) <= set(base.names) or 0 < call.positional == len(base.positional)
        if mismatch(base, call.positional, call.keywords, True) or not fits:
            continue
        fault = mismatch(override, call.positional, call.keywords, is_complete=bool(call.caller))
        if fault and _follows_verl(context, override, inherited, method.name):
            subject = dotted(inherited.path)
            problem = f"This override of `{subject}` {fault}, so verl's call fails"
            advice = f"Give it the parameters ({', '.join([*base.names, *['**kwargs'] * base.takes_any_keyword])})."
            context.report("override-arguments", method, subject, [release], problem, advice)
            return


def _follows_verl(context: Context, override: Signature, inherited: Named, name: str) -> bool:
    """Whether the override is written for verl to call. Projects with their own loop change both sides."""
    if not context.project.calls(name):
        return True
    for release in KNOWN_RELEASES:
        thing = named(inherited.path, release)
        base = thing and signature_of(thing._replace(bound=True), release)
        if base and override.names == base.names:
            return True
    return False


def _check_still_called(
    context: Context, own: OwnClass, method: Function, path: str, release: str, is_inherited: bool
) -> None:
    name, owner = method.name, path.rpartition(".")[0]
    calling = [
        other
        for other in KNOWN_RELEASES
        if (thing := named(path, other)) and thing.symbol.kind == "def" and (base := named(owner, other))
        if any(_calls_reaching(own, name, [base], other))
    ]
    note = contracts.note_on_member(owner, name) if not is_inherited else ""
    if (calling or note) and not any(name in base.file_lookups for base in own.own_bases(release)):
        words = [f"It does on {span(calling)}."] * bool(calling) + [*map(str, history.fate(path)), note]
        problem = f"verl does not call this override of `{dotted(path)}`"
        advice = " ".join(words).strip()
        context.report(
            "uncalled-override",
            method,
            dotted(path),
            [release],
            problem,
            advice,
            unless=lambda: context.project.calls(name),
        )


def _check_constructor(context: Context, own: OwnClass, method: Function, bases: dict[str, list[Named]]) -> None:
    if "__init__" in own.super_calls:
        return
    unset = {
        release: {
            name
            for ancestor in ancestry(bases[release][0].symbol, release)
            for name in usage.constructed(ancestor.path, release)
            if not name.startswith("__") and not any(name in base.file_members for base in own.own_bases(release))
        }
        for release in KNOWN_RELEASES
        if bases.get(release)
    }
    if names := sorted(set().union(*unset.values())):
        subject = dotted(bases[next(iter(unset))][0].path)
        more = len(names) - _NAMED_ATTRIBUTES
        listed = ", ".join(names[:_NAMED_ATTRIBUTES]) + (f" and {more} more" if more > 0 else "")
        context.report(
            "skipped-constructor",
            method,
            subject,
            [release for release in unset if unset[release]],
            f"`{own.node.name}` skips the constructor of `{subject}`, which leaves attributes unset",
            f"Call super().__init__, or set those that the inherited methods read: {listed}.",
        )


@lru_cache(1)  # it is asked for each release in turn
def _signature(method: Function) -> Signature | None:
    is_plain = {last_name(decorator) for decorator in method.decorator_list} <= _TRANSPARENT
    return parse_spec(function_spec(method), True) if is_plain else None


def _check_text(context: Context, own: OwnClass, method: Function) -> None:
    """Looks in a method for the catalog's override faults, and for those of a trainer's loop."""
    source = context.source
    text = source.text[source.line_starts[method.lineno - 1] : context.offset(method.end_lineno or 1, 0)]
    text += source.line(method.end_lineno or 1)
    for row in decisions.OVERRIDE_FAULTS:
        base, _, name = row["method"].partition(".")
        if name == method.name and re.search(row["pattern"], text):
            where = [release for release in own.live & read_ranges(row["where"]) if _extends(own, base, release)]
            unless = partial(context.project.mentions, row["unless"]) if "unless" in row else None
            context.report(row["rule"], method, row["subject"], where, row["problem"], row["advice"], unless=unless)
    if "generate_sequences" not in text and "from_single_dict" not in text:
        return
    releases = [release for release in own.live if _extends(own, "RayPPOTrainer", release)]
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


def _extends(own: OwnClass, name: str, release: str) -> bool:
    ancestors = (found for base in own.verl_bases(release) for found in ancestry(base.symbol, release))
    return any(found.path.endswith(f":{name}") for found in ancestors)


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


def check_registered(context: Context, decorator: ast.Call, registries: Values, node: Function | ast.ClassDef) -> None:
    for release, registry in registries.items():
        if not isinstance(registry, Named):
            continue
        if registry.symbol.path == _OLD_REGISTRY:
            _check_reward_manager(context, decorator, release)
        elif isinstance(node, Function):
            _check_function(context, node, registry, release)


def _check_function(context: Context, node: Function, registry: Named, release: str) -> None:
    name, subject = registry.symbol.path.partition(":")[2], dotted(registry.path)
    wanted = usage.unpacked(name, release)
    returns = list(_returns(node)) if wanted else []
    sizes = {_size(statement.value) for statement in returns}
    if sizes and None not in sizes and wanted not in sizes:
        problem = f"`{node.name}` returns {min(filter(None, sizes))} values, and verl unpacks {wanted}"
        context.report("broken-contract", returns[0], subject, [release], problem, decisions.ADVICE.get(name, ""))
    calls = usage.passed_to(name, release) if len(node.decorator_list) == 1 else []
    for call in calls:
        # Where the backends differ, an argument that one of them leaves out may be needed by the one in use.
        if fault := mismatch(parse_spec(function_spec(node), False), call.positional, call.keywords, len(calls) == 1):
            advice = f"verl passes {', '.join(call.keywords)}."
            problem = f"`{node.name}` {fault}, so verl's call fails"
            context.report("override-arguments", node, subject, [release], problem, advice)


def _check_reward_manager(context: Context, decorator: ast.Call, release: str) -> None:
    looking = [other for other in KNOWN_RELEASES if usage.is_consulted(_OLD_REGISTRY.partition(".registry")[0], other)]
    # 0.7.0 looks there, and by default also needs the manager in its reward loop's registry.
    if release not in looking or config_keys.defaults(release).get("reward_model.use_reward_loop"):
        context.report(
            "broken-contract",
            decorator,
            dotted(_OLD_REGISTRY),
            [release],
            "verl's reward loop does not look in the registry of verl.workers.reward_manager",
            f"The trainer does on {span(looking)}. Subclass RewardManagerBase and write run_single, and register it "
            "with verl.experimental.reward_loop.reward_manager.register.",
            unless=lambda: any(map(context.project.mentions, ("get_reward_manager_cls", "def run_single"))),
        )


def _returns(node: ast.AST) -> Iterator[ast.Return]:
    for inner in ast.iter_child_nodes(node):
        if isinstance(inner, ast.Return):
            yield inner
        elif not isinstance(inner, ast.expr | Function | ast.ClassDef):
            yield from _returns(inner)


def _size(value: ast.expr | None) -> int | None:
    is_plain = isinstance(value, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in value.elts)
    return len(value.elts) or None if isinstance(value, ast.Tuple) and is_plain else None
