"""Lists the curated rows that a checkout of verl would need as the next release: try_checkout.py FOLDER.

It catalogues the checkout in a copy of this project, so no committed file changes. Exits 1 if a row is needed.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.version import Version

from wheels import CACHE, MATRIX, listed_releases, unpacked

_NO_BYTECODE = shutil.ignore_patterns("__pycache__")


def add_as_release(checkout: Path, copy: Path) -> Path:
    """List the checkout in `copy` as the next release, and lay it out as an unpacked wheel. Returns that folder."""
    releases = listed_releases()
    newest = list(releases)[-1]
    name = f"{Version(newest).major}.{Version(newest).minor + 1}.0"
    with (copy / MATRIX.name / "releases.txt").open("a", encoding="utf-8") as listing:
        listing.write(f"\n{name} {releases[newest]}\n")
    cache = copy / CACHE.relative_to(MATRIX.parent)
    cache.mkdir(parents=True)
    for release in releases:
        (cache / release).symlink_to(unpacked(release))
    shutil.copytree(checkout / "verl", cache / name / "verl", ignore=_NO_BYTECODE)
    (cache / name / "verl/version/version").write_text(name, "utf-8")
    # The metadata gives only the bounds on dependencies, and those need no decision.
    for metadata in unpacked(newest).glob("*.dist-info"):
        shutil.copytree(metadata, cache / name / metadata.name)
    return cache / name


def main(checkout: Path) -> int:
    with TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("verl_compat", MATRIX.name):
            shutil.copytree(MATRIX.parent / part, copy / part, ignore=_NO_BYTECODE)
        release = add_as_release(checkout, copy)
        print(f"{checkout}, catalogued as verl {release.name}:", flush=True)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([folder, str(release)])}
        scripts = [copy / MATRIX.name / name for name in ("generate.py", "list_changed_traits.py")]
        return max(abs(subprocess.run([sys.executable, script], env=environment).returncode) for script in scripts)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "verl", "version", "version").is_file():
        sys.exit("Give the top folder of a checkout of verl, which holds verl/version/version.")
    sys.exit(main(Path(sys.argv[1]).resolve()))
