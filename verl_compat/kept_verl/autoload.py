"""For VERL_USE_EXTERNAL_MODULES. A process of a kept job that has imported another verl stops here."""

from verl_compat.kept_verl.start import install

install()
