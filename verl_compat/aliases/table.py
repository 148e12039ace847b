"""The aliases that the catalog cannot derive. They are curated in `catalog/data/verdicts.yaml`."""

from verl_compat.catalog.verdicts import ALIASES

STAND_INS = ALIASES
