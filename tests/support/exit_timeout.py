"""Ends a pytest that cannot exit, as when a failed test leaves a thread waiting. No test's timeout runs by then."""

import faulthandler
import sys

SECONDS = 120


def pytest_unconfigure(config):
    given = config.getoption("timeout", None)
    if limit := float(config.getini("timeout") if given is None else given):
        faulthandler.dump_traceback_later(min(limit, SECONDS), exit=True, file=sys.__stderr__)
