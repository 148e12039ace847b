"""Importing this installs the aliases. It is for VERL_USE_EXTERNAL_MODULES."""

from verl_compat.aliases import install

install()
