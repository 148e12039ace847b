"""The report on the installed verl, or on a move to another release, with the pip line that fixes each fault."""

from __future__ import annotations

import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec

from verl_compat.catalog import neighbours
from verl_compat.catalog.releases import RELEASES, pins_file, span
from verl_compat.catalog.source import SourceTree
from verl_compat.doctor.fit import PIP_NAMES, Fault, Fit
from verl_compat.doctor.needs import KEY_MODULES, PICTURE_MODULES, Trial, needs_of, picture_notes, try_imports
from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import Installation, detect
from verl_compat.installed.lookup import FEATURES, has
from verl_compat.installed.packages import version_of
from verl_compat.kept_verl import fit as pair, folder

_NEEDS_DRIVER = re.compile(r"libcuda\.so|NVIDIA driver|No CUDA GPUs|active drivers")


@dataclass
class Report:
    verl: Installation | None = None
    modules: dict[str, str | None] = field(default_factory=dict)
    features: dict[str, bool] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The installed version of each of verl's neighbours.
    neighbours: dict[str, str] = field(default_factory=lambda: _neighbours())
    #: The release that the faults are about, if that is not the installed one.
    target: str | None = None
    #: The verl that a job would keep beside the installed one.
    kept: folder.Kept | None = None

    @property
    def fix(self) -> str | None:
        """The one pip line that fixes all the faults, and installs the target if there is one."""
        faults = [Fault("", [f"verl=={self.target}"])] * bool(self.target) + self.faults
        return pip_line(*faults) if faults else None


def pip_line(*faults: Fault) -> str:
    pip = [sys.executable, "-m", "pip", "install"]
    first = dict.fromkeys(argument for fault in faults for argument in fault.install)
    commands = [[*pip, *first]] * (bool(first) or not any(fault.reinstall for fault in faults))
    commands += [[*pip, "--force-reinstall", "--no-deps", *fault.reinstall] for fault in faults if fault.reinstall]
    return " && ".join(map(shlex.join, commands))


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
    late = {name: module for name, (module, _) in neighbours.LOADED_LATE.items() if version_of(name)}
    trial = try_imports(["pyarrow", *modules, *late.values(), *PICTURE_MODULES])
    broken_late = {name: cause for name, module in late.items() if (cause := trial.errors[module])}
    # As on a cluster's login node.
    untried = [name for name, error in broken_late.items() if not trial.gpus and _NEEDS_DRIVER.search(error)]
    engines = [name for name in neighbours.NEIGHBOURS if version_of(name)]
    fit = Fit(
        str(verl.version),
        verl.release,
        needs_of(tree, engines),
        pyarrow_imports=not trial.errors["pyarrow"],
        import_errors={name: error for name, error in broken_late.items() if name not in untried},
    )
    faults = fit.faults()
    errors = {module: trial.errors[module] for module in modules}
    if not faults and (broken := next((module for module in modules if errors[module]), None)):
        faults.append(Fault(f"{broken} does not import: {errors[broken]}", _known_good(verl.release)))
    features = {feature: has(feature) for feature in FEATURES}
    notes = [f"{name} imports only where there is a GPU. Run doctor there." for name in untried]
    return Report(verl, errors, features, faults, [*fit.notes(), *notes, *_notes(verl, trial)])


def examine_move(target: str) -> Report:
    """What else must change for ``target`` to work here. It imports nothing, and needs no verl."""
    pins_file(target)  # refuses a release that one can only migrate from
    fit = Fit(target, target, neighbours.needs(target), is_planned=True)
    report = Report(faults=fit.faults(), notes=list(fit.notes()), target=target)
    python, wanted = platform.python_version().rstrip("+"), neighbours.python(target)
    if wanted and not wanted.specifier.contains(python, prereleases=True):
        problem = f"Python is {python}, and verl {target} requires {wanted}. Make a new environment first."
        report.faults.insert(0, Fault(problem, []))
    with suppress(UnavailableError):
        report.verl = detect()
    if report.verl and report.verl.release != target:
        command = f"verl-compat check --from {report.verl.release} --verl {target}"
        report.notes.append(f"`{command}` tells what must change in your own code.")
    return report


def examine_keep(text: str) -> Report:
    """The report on the installed verl, and whether it can serve the verl that `run --keep` takes `text` for."""
    kept = folder.locate(text)
    try:
        serving = pair.serving_verl(kept.folder)
    except UnavailableError as error:
        return Report(faults=[Fault(str(error), [f"verl=={RELEASES[-1]}", _vllm_for(RELEASES[-1])])], kept=kept)
    # The kept verl may come first, as the working directory does.
    sys.path.insert(0, str(serving.path.parent))
    report = examine()
    for module, problem in pair.lacks(kept.release, needs_of(SourceTree(kept.folder), ())):
        package = _vllm_for(serving.release) if module == "vllm" else PIP_NAMES.get(module, module)
        report.faults.append(Fault(problem, [package]))
    report.kept = kept
    return report


def _vllm_for(release: str) -> str:
    return neighbours.advised(release, "vllm") or "vllm"


def _neighbours() -> dict[str, str]:
    names = (*neighbours.NEIGHBOURS, *neighbours.LOADED_LATE)
    return {name: str(version) for name in names if (version := version_of(name))}


def _known_good(release: str) -> list[str]:
    return [f"verl=={release}", "-r", str(pins_file(release))]


def _notes(verl: Installation, trial: Trial) -> Iterator[str]:
    if str(verl.version) != verl.release:
        yield f"This is not a known release. It is most like {verl.release}. Names are looked up in its source."
    if trial.gpus == 0:
        yield "No GPU is visible. verl_compat.testing runs verl on the CPU."
    if trial.gpus and not version_of("flash-attn"):
        yield "flash-attn is not installed, and FSDP workers load it by default. Build it with --no-build-isolation."
    if not any(find_spec(engine) for engine in ("vllm", "sglang", "tensorrt_llm")):
        yield "No inference engine (vLLM, SGLang, TensorRT-LLM) is installed. A GPU job needs one."
    if has("separation") and not has("fully_async"):
        yield "There is no fully async trainer. The 0.7.1 wheel left it out; its git tag and later wheels have it."
    yield from picture_notes(trial)
