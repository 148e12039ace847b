"""The table of what has run. Tests add to a journal that git ignores, and `Table.write` enters that in the page."""

from __future__ import annotations

import json
import re
import subprocess
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from features import FEATURES
from verl_compat.catalog.releases import RELEASES

Outcome = Literal["failed", "ok", "refused"]
#: A cell shows the first of these that one of its tests had.
OUTCOMES: tuple[Outcome, ...] = ("failed", "ok", "refused")
JOURNAL, CELLS, PAGE = ".cache/runs.jsonl", "matrix/runs.jsonl", "docs/runs.md"
#: The guess for a row that has not run on any release.
UNKNOWN_SECONDS = 45
_TABLES = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class Cell(NamedTuple):
    release: str
    feature: str
    commit: str
    hardware: str
    #: When its last test ended, in ISO form and UTC.
    time: str
    seconds: int
    #: By pytest's id. A test that skipped is left out.
    tests: dict[str, Outcome]

    @property
    def outcome(self) -> Outcome:
        return min(self.tests.values(), key=OUTCOMES.index)

    def line(self) -> str:
        return json.dumps(self._asdict(), sort_keys=True) + "\n"


class Table:
    def __init__(self, root: Path = Path(__file__).parents[1]) -> None:
        self.root = root

    def commit(self) -> str | None:
        """The commit that the tree holds, or None if it differs in more than the table and what jobs leave behind."""

        def git(*words: str) -> str:
            return subprocess.check_output(["git", *words], cwd=self.root, stderr=subprocess.DEVNULL, text=True).strip()

        try:
            changed = git("status", "--porcelain", "--untracked-files=no", "--", ".", f":!{CELLS}", f":!{PAGE}")
            added = git("ls-files", "--others", "--exclude-standard", "--", "*.py", "adapters", "tests", "verl_compat")
            # A copy inside another project's repository has no commit of its own.
            return None if changed or added or git("rev-parse", "--show-prefix") else git("rev-parse", "HEAD")
        except (OSError, subprocess.CalledProcessError):
            return None

    def note(self, cell: Cell) -> None:
        (self.root / JOURNAL).parent.mkdir(exist_ok=True)
        # One write, since several pytests run side by side.
        with (self.root / JOURNAL).open("ab", buffering=0) as journal:
            journal.write(cell.line().encode())

    def cells(self, files: tuple[str, ...] = (CELLS, JOURNAL)) -> dict[tuple[str, str], Cell]:
        """The latest of each release and feature. Runs of one commit on the same hardware add up."""
        paths = [self.root / file for file in files]
        lines = {line for path in paths if path.exists() for line in path.read_text("utf-8").splitlines() if line}
        names = {feature.name for feature in FEATURES}
        cells: dict[tuple[str, str], Cell] = {}
        for cell in sorted((Cell(**json.loads(line)) for line in lines), key=lambda cell: cell.time):
            earlier = cells.get((cell.release, cell.feature), cell)
            if (earlier.commit, earlier.hardware) == (cell.commit, cell.hardware):
                cell = cell._replace(tests=earlier.tests | cell.tests, seconds=max(earlier.seconds, cell.seconds))
            if cell.feature in names and cell.release in RELEASES:
                cells[cell.release, cell.feature] = cell
        return cells

    def empty(self, release: str) -> dict[str, float]:
        """The rows that `full` could fill for `release`, cheapest first, with the seconds that they took elsewhere."""
        commit = self.commit()
        # What failed on another commit may have been fixed.
        cells = {key: cell for key, cell in self.cells().items() if cell.outcome != "failed" or cell.commit == commit}
        costs = {}
        for feature in FEATURES:
            if not feature.session and (release, feature.name) not in cells:
                seconds = [c.seconds for c in cells.values() if (c.feature, c.outcome) == (feature.name, "ok")]
                costs[feature.name] = median(seconds or [UNKNOWN_SECONDS])
        return dict(sorted(costs.items(), key=lambda item: item[1]))

    def page(self) -> str:
        """What the page should say, by the committed cells."""
        cells = self.cells((CELLS,))
        oldest_first = sorted(cells.values(), key=lambda cell: cell.time)
        runs = list(dict.fromkeys((cell.time[:10], cell.commit[:10], cell.hardware) for cell in oldest_first))

        def shown(cell: Cell | None) -> str:
            if cell is None:
                return ""
            number = runs.index((cell.time[:10], cell.commit[:10], cell.hardware)) + 1
            return cell.outcome + str(number).translate(_RAISED)

        rows = [[f.name, *(shown(cells.get((release, f.name))) for release in RELEASES)] for f in FEATURES]
        text = _markdown(["Feature", *RELEASES], rows)
        if runs:
            legend = [[str(number), *run] for number, run in enumerate(runs, 1)]
            text += _markdown(["Run", "Date", "Commit", "Hardware"], legend)
        return _TABLES.sub(lambda _: text + "\n", (self.root / PAGE).read_text("utf-8"))

    def write(self) -> str:
        """Enter the journal in the committed files. Returns a summary."""
        cells = self.cells()
        (self.root / CELLS).write_text("".join(cells[key].line() for key in sorted(cells)), "utf-8")
        (self.root / PAGE).write_text(self.page(), "utf-8")
        counts = [f"{sum(cell.outcome == outcome for cell in cells.values())} {outcome}" for outcome in OUTCOMES]
        return f"{PAGE}: {', '.join(counts)}, {len(FEATURES) * len(RELEASES) - len(cells)} empty"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n" + "".join(f"|{'|'.join(row)}|\n" for row in [header, ["---"] * len(header), *rows])
