"""The table that ends a nox run, counted from pytest's JUnit reports."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

_COLUMNS = ("passed", "failed", "skipped", "seconds")


class PassTable:
    def __init__(self) -> None:
        self._rows: dict[str, Counter[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._rows)

    def expect(self, row: str) -> None:
        """Show ``row`` even if its session ends before any test."""
        self._rows.setdefault(row, Counter())

    def enter(self, row: str, report: Path, finished: bool) -> bool:
        """Add one pytest run. False if it failed or passed nothing, since skips alone prove nothing."""
        counts: Counter[str] = Counter()
        for suite in ElementTree.parse(report).iter("testsuite") if report.is_file() else ():
            failed, skipped = int(suite.attrib["failures"]) + int(suite.attrib["errors"]), int(suite.attrib["skipped"])
            counts.update(failed=failed, skipped=skipped, passed=int(suite.attrib["tests"]) - failed - skipped)
            counts.update(seconds=round(float(suite.attrib["time"])))
        good = finished and counts["passed"] > 0
        counts.update(bad_runs=not good)
        self.expect(row)
        self._rows[row].update(counts)
        return good

    def __str__(self) -> str:
        width = max(map(len, ["session", *self._rows]))
        lines = ["session".ljust(width) + "".join(f"{column:>9}" for column in (*_COLUMNS, "result"))]
        for row, counts in self._rows.items():
            result = "ok" if counts["passed"] and not counts["bad_runs"] else "FAILED"
            lines.append(row.ljust(width) + "".join(f"{counts[column]:>9}" for column in _COLUMNS) + f"{result:>9}")
        passed, failed, skipped = (sum(counts[column] for counts in self._rows.values()) for column in _COLUMNS[:3])
        return "\n".join(["", *lines, "", f"{passed} passed, {failed} failed, {skipped} skipped"])
