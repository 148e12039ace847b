"""verl's reward for code goes to the sandbox, also from a function that does not know of it."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from sandbox_server import sandbox_server

from verl_compat.reward import sandbox


@pytest.mark.verl
@pytest.mark.sampled("0.7.0", "0.9.1")
def test_a_function_that_calls_verls_own_reaches_the_sandbox_after_pickling(request, tmp_path):
    from ray import cloudpickle
    from verl.utils.reward_score import default_compute_score

    request.addfinalizer((stack := ExitStack()).close)
    url, requests = stack.enter_context(sandbox_server())
    config = OmegaConf.create({"reward_model": {"sandbox_fusion": {"url": url, "memory_limit_mb": 77}}})
    manager = SimpleNamespace(compute_score=lambda code, cases: default_compute_score("apps", code, cases))
    code = f"open({str(tmp_path / 'ran here')!r}, 'w')"
    try:
        sandbox.use_in_manager(manager, config)
        sent = cloudpickle.dumps(manager)
        sandbox.use_here(OmegaConf.create())
        cases = json.dumps({"inputs": ["", ""], "outputs": ["7", "8"]})
        assert cloudpickle.loads(sent).compute_score(f"```python\n{code}```", cases) == 0.5
    finally:
        sandbox.use_here(OmegaConf.create())
    assert [(asked["code"].strip(), asked["memory_limit_MB"]) for asked in requests] == [(code, 77)] * 2
    assert not list(tmp_path.iterdir())
