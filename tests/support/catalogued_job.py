"""Lets the code that decides by traits be tested for every release at once, with no verl.

It shows what we decide, not that verl agrees. The tests on the wheels show that, and check each trait's range.
"""

import pickle
from functools import cache

import pytest
from omegaconf import OmegaConf

from verl_compat.catalog import config_keys
from verl_compat.catalog.releases import KNOWN_RELEASES, read_ranges
from verl_compat.checkpoints import anywhere
from verl_compat.config.tree import nest
from verl_compat.installed import detection
from verl_compat.installed.traits import State, Trait


@cache
def pickled_defaults(release, variant):
    """Unpickling a config is many times faster than creating or copying one."""
    return pickle.dumps(OmegaConf.create(nest(dict(config_keys.defaults(release, variant)))))


@pytest.fixture
def catalogued_job(monkeypatch, tmp_path):
    """`catalogued_job(release, settings)` gives that release's default config, and makes the traits its own."""

    def job(release, settings=(), variant="fsdp"):
        def state(trait):
            releases = read_ranges(trait.releases)
            if release in releases:
                return State.PRESENT
            return State.NO_LONGER if releases & set(KNOWN_RELEASES[: KNOWN_RELEASES.index(release)]) else State.NOT_YET

        (tmp_path / release / "version").mkdir(parents=True, exist_ok=True)
        (tmp_path / release / "version/version").write_text(release)
        monkeypatch.setattr(detection, "_package_folder", lambda: str(tmp_path / release))
        monkeypatch.setattr(Trait, "state", property(state))
        # There is no Ray here either, so the job's files are on this disk.
        monkeypatch.setattr(anywhere, "_has_cluster", lambda address: False)
        config = pickle.loads(pickled_defaults(release, variant))
        for key, value in {"actor_rollout_ref.rollout.name": "vllm", **dict(settings)}.items():
            OmegaConf.update(config, key, value)
        return config

    return job
