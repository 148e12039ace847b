"""Lists the names and config keys that went away and have no verdict yet. Exits 1 if there are any."""

import sys

from verl_compat.catalog.verdicts import without_verdict
from verl_compat.config.history import keys_without_verdict

if __name__ == "__main__":
    lines = [f"{release} {path}" for release, path in without_verdict()] + keys_without_verdict()
    print("\n".join(["These went away and need a verdict:", *lines]) if lines else "Everything has a verdict.")
    sys.exit(bool(lines))
