"""Checks that the archives hold the committed files that they should, and no more: check_dist.py WHEEL SDIST."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

PACKAGES = ("verl_compat", "adapters")
# The build backend adds .gitignore to every sdist.
BESIDE_THEM = ("examples", "CHANGELOG.md", "LICENSE", "README.md", "pyproject.toml", ".gitignore")


def tracked(*paths: str) -> set[str]:
    listing = subprocess.check_output(["git", "ls-files", "-z", *paths], cwd=Path(__file__).parents[1], text=True)
    return set(listing.split("\0")[:-1])


def differences(archive: str, held: set[str], wanted: set[str]) -> list[str]:
    return [f"{archive} {'lacks' if name in wanted else 'should not hold'} {name}" for name in sorted(held ^ wanted)]


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel, tarfile.open(sys.argv[2]) as sdist:
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()} - {"PKG-INFO"}
    faults = differences("The wheel", in_wheel, {name.removeprefix("adapters/") for name in tracked(*PACKAGES)})
    faults += differences("The sdist", in_sdist, tracked(*PACKAGES, *BESIDE_THEM))
    sys.exit("\n".join(faults) or None)
