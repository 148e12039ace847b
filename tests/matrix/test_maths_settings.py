"""The sweep over verl's settings leaves none out."""

import re

from maths_settings import ACTOR, BASE, NOT_TRIED, TRIALS
from verl_compat.catalog import RELEASES, config_keys
from verl_compat.testing.parity.recording import OVERRIDES


def test_each_key_of_a_trained_section_is_tried_or_has_a_reason():
    shared = config_keys.defaults("0.6.1", "fsdp").keys() & config_keys.defaults(RELEASES[-1], "fsdp").keys()
    tried = {word.lstrip("+").partition("=")[0] for word in [*OVERRIDES, *BASE, *" ".join(TRIALS).split()]}
    keys = {key for key in shared if key.startswith(("algorithm.", "critic.", f"{ACTOR}."))}

    assert len(keys) > 80
    assert sorted(key for key in keys - tried if not re.search("|".join(NOT_TRIED.values()), key)) == []
