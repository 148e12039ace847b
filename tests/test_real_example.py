"""What examples/real.py sets before it starts. tests/engines/test_real_job.py trains with it."""

import runpy
from pathlib import Path

import pytest

import verl_compat
from verl_compat.config import build
from verl_compat.installed import choices
from verl_compat.job_config import modes


@pytest.mark.verl
def test_float32_reaches_each_key_that_this_release_reads(capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/real.py"))

    config = modes.for_mode(build({}, [*example["SETTINGS"], *example["in_float32"]()]).config, "colocated")

    fsdp = config.actor_rollout_ref.actor.fsdp_config
    assert (config.actor_rollout_ref.rollout.dtype, fsdp.mixed_precision.param_dtype) == ("float32", "fp32")
    if verl_compat.detect().release == "0.6.0":
        assert "always trains in bfloat16" in capsys.readouterr().out
    elif not choices.uses_engine(config):
        assert fsdp.dtype == "float32", "the legacy actor's autocast reads this one"
