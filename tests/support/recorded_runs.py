"""Notes test results for the table of what has run, and chooses the tests that its empty cells need."""

import os
import platform
import re
from collections import defaultdict
from contextlib import contextmanager
from datetime import datetime, timezone
from importlib.metadata import distributions
from pathlib import Path

import pytest

import verl_compat
from feature_table import PAGE, Cell, Table
from features import FEATURES


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="note the results for the table of what has run")
    parser.addoption(
        "--fill",
        type=float,
        metavar="SECONDS",
        help="run and record only what the table's empty cells need, if it took at most SECONDS on other releases",
    )


def pytest_configure(config):
    if config.option.fill is not None:
        config.option.full = config.option.record = True
    if config.option.record:
        config.pluginmanager.register(Recorder(config.rootpath))


@pytest.fixture
def refused(request):
    """As `pytest.raises`, for a feature that this release lacks. The table then says "refused", and not "ok"."""

    @contextmanager
    def expect(error, match):
        with pytest.raises(error, match=match) as caught:
            yield caught
        request.node.user_properties.append(("refused", str(caught.value)))

    return expect


def released_wheel():
    """The release that is installed, or None for a checkout or a build of one."""
    if not verl_compat.has("DataProto"):
        return None
    verl = verl_compat.detect()
    wheels = distributions(name="verl", path=[str(verl.path.parent)])
    from_an_index = any(wheel.read_text("WHEEL") and not wheel.read_text("direct_url.json") for wheel in wheels)
    return verl.release if from_an_index and str(verl.version) == verl.release else None


def hardware(with_gpu):
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"
    if not with_gpu:
        return cpu
    import torch

    return f"{torch.cuda.get_device_name()}; {cpu}"


class Recorder:
    """Notes a row when the last of its chosen tests has ended, so a run that is stopped keeps its finished rows."""

    def __init__(self, root):
        self.table = Table(root)
        self.commit, self.release = self.table.commit(), released_wheel()
        self.waiting, self.outcomes, self.seconds = {}, {}, defaultdict(float)
        self.obstacle = None
        if not self.release:
            self.obstacle = "verl is not a released wheel"
        elif not self.commit:
            self.obstacle = "the tree differs from its commit"

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        if config.option.fill is not None:
            if self.obstacle:
                raise pytest.UsageError(f"--fill could record nothing, since {self.obstacle}.")
            needed = self._needed(items, config.option.fill)
            config.hook.pytest_deselected(items=[item for item in items if item not in needed])
            items[:] = needed
        self.waiting = {f: {item.nodeid for item in items if f.is_shown_by(item.nodeid)} for f in FEATURES}

    def _needed(self, items, limit):
        features, needed = {feature.name: feature for feature in FEATURES}, {}
        for name, seconds in self.table.empty(self.release).items():
            if seconds <= limit:
                own = [item for item in items if features[name].is_shown_by(item.nodeid)]
                needed |= dict.fromkeys([item for item in own if not item.get_closest_marker("full")] or own)
        return needed

    def pytest_runtest_logreport(self, report):
        test = report.nodeid
        self.seconds[test] += report.duration
        if report.failed:
            self.outcomes[test] = "failed"
        elif report.passed and report.when == "call":
            self.outcomes.setdefault(test, "refused" if "refused" in dict(report.user_properties) else "ok")
        if report.when == "teardown":
            for feature, waiting in self.waiting.items():
                if waiting == {test}:
                    self._note(feature)
                waiting.discard(test)

    def _note(self, feature):
        tests = {test: outcome for test, outcome in self.outcomes.items() if feature.is_shown_by(test)}
        if not tests or self.obstacle:
            return
        if self.table.commit() != self.commit:
            self.obstacle = "the tree changed during the run"
            return
        where, now = hardware(feature.session == "gpu"), datetime.now(timezone.utc).isoformat()
        seconds = round(sum(self.seconds[test] for test in tests))
        self.table.note(Cell(self.release, feature.name, self.commit, where, now, seconds, tests))

    def pytest_terminal_summary(self, terminalreporter):
        if self.obstacle:
            terminalreporter.line(f"Not recorded for {PAGE}, since {self.obstacle}.")
