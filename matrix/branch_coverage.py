"""Branch coverage, added up over nox's sessions.

coverage.py traces every Python call, also torch's and verl's, and a worker that Ray kills cannot save its data.
"""

from __future__ import annotations

import hashlib
import marshal
import shutil
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from branch_marks import Branch, compile_marked

RECORDER = Path(__file__).with_name("branch_recorder.py")


class Coverage:
    """Of the `packages`, less the files in `omit`. Data from another state of their source is not counted."""

    def __init__(self, packages: Iterable[Path], cache: Path, omit: Iterable[Path] = ()) -> None:
        self.branches: list[Branch] = []
        self._modules: dict[str, bytes] = {}
        omitted, digest = set(omit), hashlib.sha256()
        for package in packages:
            for file in sorted(set(package.rglob("*.py")) - omitted):
                name = ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
                source = file.read_bytes()
                self._modules[name] = marshal.dumps(
                    (source, compile_marked(source, str(file.resolve()), self.branches))
                )
                digest.update(name.encode() + source)
        self._folder = cache / digest.hexdigest()[:16]

    def start(self, session: str, site_packages: Path) -> dict[str, str]:
        """Forget the session's earlier run. Returns the variables under which that environment's Python records."""
        for stale in set(self._folder.parent.glob("*")) - {self._folder}:
            shutil.rmtree(stale, ignore_errors=True)
        code = self._folder / sys.implementation.cache_tag
        code.mkdir(parents=True, exist_ok=True)
        for name, marked in self._modules.items():
            # Renamed last, since the tests of another nox may be loading it.
            partial = self._folder / f"{session}.partial"
            partial.write_bytes(marked)
            partial.replace(code / name)
        shutil.copy(RECORDER, site_packages)
        line = f"import os; 'BRANCH_HITS' in os.environ and __import__({RECORDER.stem!r})\n"
        (site_packages / f"{RECORDER.stem}.pth").write_text(line, "utf-8")
        hits = self._folder / f"{session}.hits"
        # A new file, since a process left over from the earlier run may still have the old one mapped.
        hits.unlink(missing_ok=True)
        hits.write_bytes(bytes(len(self.branches)))
        return {"BRANCH_HITS": str(hits)}

    def sessions(self) -> set[str]:
        """Those that have taken a branch."""
        return {file.stem for file in self._folder.glob("*.hits") if any(file.read_bytes())}

    def missed(self) -> list[Branch]:
        runs = [file.read_bytes() for file in self._folder.glob("*.hits")]
        return [branch for index, branch in enumerate(self.branches) if not any(run[index] for run in runs)]

    def percent(self) -> float:
        return 100 * (1 - len(self.missed()) / len(self.branches))

    def table(self, root: Path) -> str:
        """A row for each folder two levels below `root`, and the total."""

        def counted(branches: list[Branch]) -> Counter[str]:
            rows = Counter("/".join(Path(file).parent.relative_to(root).parts[:2]) for file, _, _ in branches)
            return Counter({**dict(sorted(rows.items())), "total": len(branches)})

        known, missed = counted(self.branches), counted(self.missed())
        width = max(map(len, known))
        rows = [f"{row:{width}}{n:>10}{missed[row]:>8}{1 - missed[row] / n:>8.1%}" for row, n in known.items()]
        return "\n".join([f"{'':{width}}  branches  missed   taken", *rows])
