"""Named in VERL_USE_EXTERNAL_MODULES by `cpu_cluster`: importing it turns the CPU backend on for good."""

import os

from verl_compat.testing.backend import patches

# verl sets this variable for the ranks of a worker group.
patches.install(training="WG_BACKEND" in os.environ)
