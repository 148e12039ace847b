"""Turns the trial import and verl's needs into faults, each with the pip line that mends it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from verl_compat.catalog.releases import DATA, RELEASES, pins_file, span
from verl_compat.catalog.source import SourceTree
from verl_compat.detection import Installation, detect
from verl_compat.doctor.needs import foreign_imports
from verl_compat.doctor.trial import Trial, try_imports
from verl_compat.errors import UnavailableError
from verl_compat.features import FEATURES, has

KEY_MODULES = (
    "verl",
    "verl.trainer.main_ppo",
    "verl.trainer.ppo.ray_trainer",
    "verl.trainer.ppo.v1",
    "verl.experimental.agent_loop",
    "verl.experimental.separation.ray_trainer",
    "verl.experimental.fully_async_policy.fully_async_main",
    "verl.checkpoint_engine",
    "verl.workers.fsdp_workers",
    "verl.workers.engine_workers",
)
_PIP_NAMES = {
    "PIL": "pillow",
    "hydra": "hydra-core",
    "ray": "ray[default]",
    "transfer_queue": "TransferQueue",
    "yaml": "PyYAML",
    "zmq": "pyzmq",
}
_OLD_PYARROW = "pyarrow<23"
# These cannot stay as they are when numpy, pyarrow or transformers go back, and pip re-resolves only what is named.
_FOLLOWERS = ["datasets", "peft"]


@dataclass
class Fault:
    problem: str
    #: What to give to ``pip install``.
    install: list[str]


@dataclass
class Report:
    verl: Installation | None = None
    modules: dict[str, str | None] = field(default_factory=dict)
    features: dict[str, bool] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def pip_line(*faults: Fault) -> str:
    arguments = dict.fromkeys(argument for fault in faults for argument in fault.install)
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def examine() -> Report:
    try:
        verl = detect()
    except UnavailableError as error:
        problem = str(error).partition(" `verl-compat doctor`")[0]
        return Report(faults=[Fault(problem, _known_good(RELEASES[-1]))])
    if verl.release not in RELEASES:
        problem = f"verl {verl.version} is a release to migrate from. Programs run on {span(RELEASES)}."
        return Report(verl, faults=[Fault(problem, _known_good(RELEASES[-1]))])
    tree = SourceTree(verl.path.parent)
    modules = [module for module in KEY_MODULES if tree.has_module(module)]
    trial = try_imports(["pyarrow", *modules])
    needs = foreign_imports(tree, modules)
    bounds = _declared_bounds(verl)
    faults = list(_missing_packages(needs, bounds))
    for conflict in _version_conflicts(verl, needs, bounds, trial):
        faults.append(Fault(conflict.problem, conflict.install + _FOLLOWERS))
    # Left to itself, pip would take these past verl's limits to suit what it installs.
    caps = [str(bound) for bound in bounds.values() if "<" in str(bound.specifier)]
    faults = [Fault(fault.problem, fault.install + caps) for fault in faults]
    errors = {module: trial.errors[module] for module in modules}
    if not faults and (broken := next((module for module in modules if errors[module]), None)):
        faults.append(Fault(f"{broken} does not import: {errors[broken]}", _known_good(verl.release)))
    features = {feature: has(feature) for feature in FEATURES}
    return Report(verl, errors, features, faults, list(_notes(verl, trial)))


def _missing_packages(needs: dict[str, str], bounds: dict[str, Requirement]) -> Iterator[Fault]:
    packages = {name.partition(".")[0]: module for name, module in reversed(needs.items())}
    for package, module in sorted(packages.items()):
        if find_spec(package) is None:
            name = _PIP_NAMES.get(package, package)
            yield Fault(f"{name} is not installed, and {module} imports it.", [str(bounds.get(name, name))])


def _version_conflicts(
    verl: Installation, needs: dict[str, str], bounds: dict[str, Requirement], trial: Trial
) -> Iterator[Fault]:
    for name, bound in bounds.items():
        if _breaks(bound):
            problem = f"{name} is {metadata.version(name)}, and verl {verl.version} requires {bound}."
            # Going back to numpy 1 would otherwise bring the next fault.
            yield Fault(problem, [str(bound), *[_OLD_PYARROW] * (name == "numpy" and "1.26" in bound.specifier)])
    if trial.errors["pyarrow"] and _breaks(Requirement("numpy>=2")) and _breaks(Requirement(_OLD_PYARROW)):
        problem = f"pyarrow {metadata.version('pyarrow')} does not import beside numpy {metadata.version('numpy')}."
        if "numpy" not in bounds or not _breaks(bounds["numpy"]):
            yield Fault(problem, [_OLD_PYARROW])
    dropped = "transformers.AutoModelForVision2Seq"
    if dropped in needs and _breaks(Requirement("transformers<5")):
        problem = f"transformers {metadata.version('transformers')} has no {dropped}, and {needs[dropped]} imports it."
        yield Fault(problem, ["transformers<5"])


def _breaks(bound: Requirement) -> bool:
    """Whether the package is installed at a version outside ``bound``."""
    try:
        return not bound.specifier.contains(metadata.version(bound.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _declared_bounds(verl: Installation) -> dict[str, Requirement]:
    """The limits of this very release. Those of a nearby one say nothing sure about a checkout or a fork."""
    for line in (DATA / "bounds.txt").read_text("utf-8").splitlines():
        release, *bounds = line.split()
        if release == str(verl.version):
            return {bound.name: bound for bound in map(Requirement, bounds)}
    return {}


def _known_good(release: str) -> list[str]:
    return [f"verl=={release}", "-r", str(pins_file(release))]


def _notes(verl: Installation, trial: Trial) -> Iterator[str]:
    if str(verl.version) != verl.release:
        yield f"This is not a catalogued release. It is most like {verl.release}, and names are probed."
    if trial.gpus == 0:
        yield "No GPU is visible. verl_compat.testing runs verl on the CPU."
    if not any(find_spec(engine) for engine in ("vllm", "sglang", "tensorrt_llm")):
        yield "No inference engine (vLLM, SGLang, TensorRT-LLM) is installed. A GPU job needs one."
    if has("separation") and not has("fully_async"):
        yield "There is no fully async trainer. The 0.7.1 wheel left it out; its git tag and later wheels have it."
