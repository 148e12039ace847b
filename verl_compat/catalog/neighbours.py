"""The packages that verl stands on: the limits that each release declares, what it imports, and known breaks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement

from verl_compat.catalog.releases import DATA, engine_pins_file, read_ranges, write_ranges

#: The module of each, by the name that pip knows.
NEIGHBOURS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "megatron-core": "megatron.core",
    "megatron-bridge": "megatron.bridge",
    "transformers": "transformers",
    "trl": "trl",
    "peft": "peft",
    "tensordict": "tensordict",
    "ray": "ray",
}
#: verl imports these late or by name, so `doctor` tries each that is installed. Each has the jobs that load it.
LOADED_LATE = {
    "flash-attn": ("flash_attn", "FSDP workers load it by default"),
    "megatron-core": ("megatron.core", "Megatron jobs load it"),
    "mbridge": ("mbridge", "Megatron jobs load it with use_mbridge"),
    "uvloop": ("uvloop", "Ray's workers and vLLM load it"),
    "uvicorn": ("uvicorn", "the inference servers load it"),
}
#: What pip needs to compile a package for the installed torch.
BUILD_OPTIONS = {"flash-attn": ("--no-build-isolation", "--no-cache-dir")}
#: These import names from another package and declare no limit for it, so it moves to the advised version with them.
STANDS_ON = {"mbridge": "megatron-core"}
#: The part of verl that every job loads.
CORE = "core"


class Need(NamedTuple):
    #: ``CORE``, or the engine whose jobs alone need it.
    part: str
    #: A dotted name, or several joined by ``|`` of which one will do.
    name: str
    #: A module of verl's that imports it.
    module: str


class Break(NamedTuple):
    """One that looking up verl's imports cannot find, as in a package that makes its names on demand."""

    releases: str
    #: The versions that work.
    requirement: str
    cause: str
    #: The import that fails. If it is given, a verl that has it is affected, whatever its version.
    name: str = ""
    #: It is a fault only if this is installed too, and otherwise a note.
    beside: str = ""
    #: A variable that mends it if it is 1. A launch script may set it, so this is only a note.
    variable: str = ""


_NO_VALUE_HEAD = "it has no AutoModelForCausalLMWithValueHead, which FSDP workers import whenever trl is installed"
_NO_MODEL_TYPE = "it has no ModelType.encoder_and_decoder, which {} reads for every Megatron model"
_NO_LOOP = "Ray's workers then make no event loop on demand, and verl's ask for one in the default sync mode"
_PORT_CLOSES = "the HTTP servers close their port as they start, and SGLang gets its weights through it"
_FALLS_BACK = "it may pick its V0 engine off the main thread, and verl's async server builds only V1"
_VISION = "transformers.AutoModelForVision2Seq"
_BREAKS = (
    Break("0.6.0-0.7.0", "transformers<5", f"it has no {_VISION}, which verl imports", _VISION),
    Break("0.6.0-0.7.1", "trl<0.29", _NO_VALUE_HEAD),
    Break("0.8.0-", "trl<1.13", _NO_VALUE_HEAD),
    Break("0.8.0-", "tensordict>=0.10", "the engine workers need its nested tensors, and verl asserts that version"),
    Break("0.9.0-", "peft>=0.18", "it does not import beside transformers 5"),
    Break("0.9.0-", "vllm>=0.18", "verl.third_party.vllm refuses it"),
    Break("0.6.0-0.6.0", "uvloop<0.22", _NO_LOOP),
    Break("0.6.0-0.7.0", "uvicorn<0.41", _PORT_CLOSES, beside="sglang"),
    Break("0.6.0-0.8.0", "megatron-core<0.18", _NO_MODEL_TYPE.format("verl")),
    Break("0.9.0-", "megatron-core<0.18", _NO_MODEL_TYPE.format("mbridge"), beside="mbridge<=0.15.1"),
    Break("0.6.0-0.8.0", "vllm>=0.11", _FALLS_BACK, variable="VLLM_USE_V1"),
)
#: Beyond a limit that pip enforces, and yet verl's own tests of its data types pass.
_HARMLESS = (("0.6.0-", "tensordict==0.11.*"),)
#: The SGLang that these releases declare pins a transformers that they refuse.
_ADVISED = (("0.9.0-", "sglang==0.5.14"),)


def owner(name: str) -> str | None:
    """The neighbour that a dotted name belongs to."""
    dotted = name.partition("|")[0] + "."
    return next((package for package, module in NEIGHBOURS.items() if dotted.startswith(f"{module}.")), None)


def breaks(release: str, imported: Collection[str], *, conditional: bool = False) -> list[Break]:
    """With `conditional`, also those that depend on another package or on a variable."""
    known = (b for b in _BREAKS if conditional or not (b.beside or b.variable))
    return [b for b in known if (b.name in imported if b.name else release in read_ranges(b.releases))]


def is_harmless(release: str, package: str, version: str) -> bool:
    return any(row.name == package and row.specifier.contains(version) for row in _rows(_HARMLESS, release))


def advised(release: str, package: str) -> str | None:
    """The version to install of an engine or related package: one that has trained, or else the declared one."""
    lines = (line.partition("#")[0].strip() for line in engine_pins_file(release).read_text("utf-8").splitlines())
    pins = (Requirement(line) for line in lines if line.startswith(f"{package}=="))
    rows = (*_rows(_ADVISED, release), *pins, *of_extras(release).values())
    return next((f"{row.name}{row.specifier}" for row in rows if row.name == package), None)


def needs(release: str) -> list[Need]:
    rows = (line.split("\t") for line in (DATA / "needs.txt").read_text("utf-8").splitlines())
    return [Need(*need) for *need, ranges in rows if release in read_ranges(ranges)]


def required(release: str) -> dict[str, Requirement]:
    """Those that pip enforces. Empty for a version that is no catalogued release."""
    return _read("bounds.txt", release)


def of_extras(release: str) -> dict[str, Requirement]:
    """Those of the extras, such as `verl[vllm]`, which pip enforces only if the extra was asked for."""
    return _read("extra_bounds.txt", release)


def python(release: str) -> Requirement | None:
    return _read("python.txt", release).get("python")


def allows(release: str, package: str, version: str) -> bool:
    bound = required(release).get(package)
    return bound is None or bound.specifier.contains(version)


def dump(needs_by_release: Mapping[str, Iterable[Need]]) -> str:
    """The text of ``data/needs.txt`` for these releases, oldest first."""
    having: dict[Need, list[str]] = {}
    for release, found in needs_by_release.items():
        for need in found:
            having.setdefault(need, []).append(release)
    order = list(needs_by_release)
    return "".join("\t".join([*need, write_ranges(having[need], order)]) + "\n" for need in sorted(having))


def _rows(table: Iterable[tuple[str, str]], release: str) -> list[Requirement]:
    return [Requirement(text) for releases, text in table if release in read_ranges(releases)]


@cache
def _read(name: str, release: str) -> dict[str, Requirement]:
    rows = (line.split() for line in (DATA / name).read_text("utf-8").splitlines())
    return {bound.name: bound for first, *bounds in rows if first == release for bound in map(Requirement, bounds)}
