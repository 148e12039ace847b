"""For VERL_USE_EXTERNAL_MODULES. A process of a kept job that has imported another verl stops here."""

import os

from verl_compat.installed.source import KEPT
from verl_compat.kept_verl.start import install

if KEPT in os.environ:
    install()
