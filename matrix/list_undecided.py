"""Lists the names and config keys that went away and have no decision yet. Exits 1 if there are any."""

import sys

from verl_compat.catalog.decisions import without_decision
from verl_compat.config.history import keys_without_decision

if __name__ == "__main__":
    lines = [f"{release} {path}" for release, path in without_decision()] + keys_without_decision()
    print("\n".join(["These went away and need a decision:", *lines]) if lines else "Everything has a decision.")
    sys.exit(bool(lines))
