"""doctor's decisions on verl's neighbours. The packages are small stand-ins, of which only the files are read."""

import json
import shlex
import sys
from importlib import invalidate_caches

import pytest
from click.testing import CliRunner
from packaging.specifiers import SpecifierSet

from verl_compat.catalog import RELEASES, neighbours
from verl_compat.catalog.neighbours import CORE, Need
from verl_compat.catalog.source import SourceTree
from verl_compat.cli import main
from verl_compat.doctor import fit
from verl_compat.doctor.examination import pip_line
from verl_compat.doctor.fit import Fit
from verl_compat.doctor.needs import foreign_imports

ANY_NAME = "def __getattr__(name): ...\n"


class Site:
    def __init__(self, root):
        self.root = root

    def add(self, package, version, *requires):
        folder = self.root / f"{package.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        lines = [f"Name: {package}", f"Version: {version}", *(f"Requires-Dist: {text}" for text in requires)]
        (folder / "METADATA").write_text("\n".join(lines) + "\n")
        invalidate_caches()

    def write(self, name, text=""):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        invalidate_caches()

    def move_to(self, release):
        """The problems, the notes and what pip is given, with every package that verl imports at hand."""
        for need in neighbours.needs(release):
            if need.part == CORE and "." not in need.name and not (self.root / need.name).exists():
                self.write(f"{need.name}/__init__.py", ANY_NAME)
        return self.report(release)

    def report(self, release):
        result = CliRunner().invoke(main, ["doctor", "--to", release, "--json"], catch_exceptions=False)
        report = json.loads(result.stdout)
        assert result.exit_code == bool(report["faults"])
        problems = [fault["problem"] for fault in report["faults"] if not fault["problem"].startswith("Python is")]
        return problems, report["notes"], shlex.split(report["fix"])[4:]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that stands for all that is installed, whatever this environment has."""
    from importlib.machinery import PathFinder
    from importlib.metadata import Distribution, PackageNotFoundError

    def from_name(name):
        for found in Distribution.discover(name=name, path=[str(tmp_path)]):
            return found
        raise PackageNotFoundError(name)

    monkeypatch.setattr(Distribution, "from_name", from_name)
    monkeypatch.setattr(fit, "find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)]))
    return Site(tmp_path)


@pytest.mark.parametrize("release", RELEASES)
def test_a_move_with_nothing_in_its_way_installs_only_verl(site, release):
    assert site.move_to(release)[::2] == ([], [f"verl=={release}"])


def test_a_move_names_the_packages_that_verl_does_not_declare(site):
    assert "TransferQueue" in site.report("0.9.0")[2]
    assert "TransferQueue" not in site.report("0.8.0")[2]


@pytest.mark.parametrize(
    ("package", "version", "broken", "fix"),
    [
        ("trl", "0.29.0", RELEASES[:4], "trl<0.29"),
        ("trl", "1.13.0", RELEASES, "trl<"),
        ("trl", "0.28.0", (), ""),
        ("peft", "0.17.1", RELEASES[5:], "peft>=0.18"),
        ("vllm", "0.12.0+cu129", RELEASES[5:], "vllm==0.24.0"),
        ("tensordict", "0.9.1", RELEASES[4:], "tensordict>=0.10"),
        ("tensordict", "0.11.0", (), ""),
        ("tensordict", "0.16.1", RELEASES, "tensordict!=0.9.0,<=0.10.0"),
        ("transformers", "5.9.0", RELEASES[:3], "transformers<5"),
        ("transformers", "5.6.0", (*RELEASES[:3], *RELEASES[5:]), "transformers"),
        ("ray", "2.40.0", RELEASES, "ray>=2.41.0"),
    ],
)
def test_known_breaks_are_faults_on_their_releases_alone(site, package, version, broken, fix):
    site.add(package, version)
    for release in RELEASES[:7]:
        problems, _, install = site.move_to(release)
        assert [problem.split()[0] for problem in problems] == [package] * (release in broken), release
        assert release not in broken or any(argument.startswith(fix) for argument in install)


@pytest.mark.parametrize(("package", "version"), [("trl", "0.27.0"), ("vllm", "0.17.0"), ("tensordict", "0.11.0")])
def test_a_limit_that_is_harmless_to_exceed_is_a_note(site, package, version):
    site.add(package, version)
    problems, notes, _ = site.move_to("0.7.1")
    assert not problems and any(note.startswith(f"{package} is {version}") for note in notes)


def test_a_neighbour_that_holds_another_back_must_move_too(site):
    site.add("numpy", "1.26.4")
    site.add("transformers", "4.57.1")
    site.add("sglang", "0.5.8", "transformers==4.57.1", "numpy")
    site.add("megatron-core", "0.14.0", "numpy<2.0.0")
    site.add("peft", "0.18.0", "transformers", "numpy<2; extra == 'test'", "not a requirement!")
    problems, _, install = site.move_to("0.9.1")
    assert [problem.split()[0] for problem in problems] == ["numpy", "transformers", "sglang", "megatron-core"]
    assert {"verl==0.9.1", "numpy>=2.0.0", "sglang==0.5.14", "megatron-core==0.16.1"} <= set(install)
    assert site.move_to("0.8.0")[0] == []


def test_an_engine_is_judged_by_its_files_and_not_by_its_version(site):
    site.add("vllm", "0.11.0")
    site.write("vllm/__init__.py")
    site.write("vllm/lora/lora_model.py", "class LoRAModel: ...\n")
    site.write("vllm/lora/__init__.py")
    old, new = "vllm.lora.models.LoRAModel", "vllm.lora.lora_model.LoRAModel"
    (fault,) = Fit("0.6.1", "0.6.1", [Need("vllm", old, "verl.a")]).faults()
    assert f"vllm 0.11.0 has no {old}, which verl.a imports" in fault.problem
    assert not Fit("0.6.1", "0.6.1", [Need("vllm", f"{old}|{new}", "verl.a")]).faults()


def test_a_break_of_the_nearest_release_is_only_a_note_for_a_checkout(site):
    site.add("trl", "0.29.0")
    checkout = Fit("0.8.0.dev0", "0.7.1", [])
    assert not checkout.faults() and "may break" in next(checkout.notes())


@pytest.mark.parametrize(
    ("text", "is_lacking"),
    [
        ("def X(): ...", False),
        ("try:\n    from a import b as X\nexcept ImportError:\n    pass", False),
        ("if a:\n    X, Y = 1, 2", False),
        ("from a import *", False),
        (ANY_NAME, False),
        ("def broken(X", False),
        ("# X is gone\ndef f():\n    X = 1", True),
        ("class A:\n    X = 1", True),
        ("", True),
    ],
)
def test_a_name_is_lacking_only_if_that_is_certain(site, text, is_lacking):
    site.write("space/core/module.py", text)
    assert fit.lacks("space.core.module.X") is is_lacking
    assert fit.lacks("space.core.other") and not fit.lacks("space.core.module")
    assert "space" not in sys.modules


def test_an_import_with_a_fallback_needs_either_name(site):
    fallback = "try:\n    from a.new import X\nexcept ImportError:\n    from a.old import X\n"
    site.write("verl/__init__.py", fallback + "try:\n    import b\nexcept ImportError:\n    b = None\n")
    assert list(foreign_imports(SourceTree(site.root), ["verl"])) == ["a.new.X|a.old.X"]


@pytest.mark.parametrize(
    ("first", "second", "meet"),
    [("<5", ">=5.5.3", False), ("==5.6.0", "!=5.6.0", False), (">4", "<5", True), ("", "<2", True), ("<3", "<2", True)],
)
def test_whether_two_limits_can_both_hold(first, second, meet):
    assert fit._overlap(SpecifierSet(first), SpecifierSet(second)) is meet


def test_damaged_metadata_is_passed_over(site):
    site.add("trl", "unknown")
    assert site.move_to("0.7.1")[0] == []


def test_a_python_that_is_too_new_is_named(site, monkeypatch):
    monkeypatch.setattr("platform.python_version", lambda: "3.13.1")
    assert "Python is 3.13.1" in CliRunner().invoke(main, ["doctor", "--to", "0.9.1"]).stdout
    assert "Python is" not in CliRunner().invoke(main, ["doctor", "--to", "0.9.0"]).stdout


@pytest.mark.parametrize(("release", "cause"), [("0.9.7", "not a known verl release"), ("0.5.0", "migrate from")])
def test_a_release_that_cannot_be_moved_to_is_refused(release, cause):
    result = CliRunner().invoke(main, ["doctor", "--to", release])
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("release", "packages", "kind", "fix"),
    [
        ("0.6.0", {"uvloop": "0.22.0"}, "fault", "uvloop<0.22"),
        ("0.6.1", {"uvloop": "0.22.0"}, None, None),
        ("0.7.0", {"uvicorn": "0.41.0", "sglang": "0.5.6"}, "fault", "uvicorn<0.41"),
        ("0.7.0", {"uvicorn": "0.41.0"}, "note", None),
        ("0.8.0", {"megatron-core": "0.18.0"}, "fault", "megatron-core==0.16.1"),
        ("0.9.1", {"megatron-core": "0.18.0", "mbridge": "0.15.1"}, "fault", "megatron-core==0.16.1"),
        ("0.9.1", {"megatron-core": "0.18.0", "mbridge": "0.16.0"}, "note", None),
        ("0.6.1", {"vllm": "0.10.0"}, "note", None),
    ],
)
def test_a_break_counts_as_far_as_it_is_certain(site, monkeypatch, release, packages, kind, fix):
    monkeypatch.delenv("VLLM_USE_V1", raising=False)
    for package, version in packages.items():
        site.add(package, version)
    problems, notes, line = site.move_to(release)
    start = "{} {} breaks".format(*next(iter(packages.items())))
    said = [name for name, texts in (("fault", problems), ("note", notes)) for text in texts if text.startswith(start)]
    assert said == [kind] * bool(kind)
    assert fix is None or fix in line


def test_a_package_that_does_not_import_is_installed_again_by_itself(site):
    site.add("flash-attn", "2.8.3+cu12torch2.8")
    site.add("mbridge", "0.15.1")
    faults = Fit("0.7.1", "0.7.1", [], import_errors={"flash-attn": "undefined symbol", "mbridge": "no name"}).faults()
    first, flash, bridge = (shlex.split(command)[4:] for command in pip_line(*faults).split(" && "))
    assert first[:2] == ["mbridge==0.15.1", "megatron-core==0.16.1"]
    assert flash == ["--force-reinstall", "--no-deps", "--no-build-isolation", "--no-cache-dir", "flash-attn==2.8.3"]
    assert bridge == ["--force-reinstall", "--no-deps", "mbridge==0.15.1"]
