import copy

import pytest

from verl_compat.agent_loop.base import Trajectory
from verl_compat.agent_loop.registry import LOOPS


@pytest.fixture(autouse=True)
def forget_loops():
    before = dict(LOOPS)
    yield
    LOOPS.clear()
    LOOPS.update(before)


class ScriptedServers:
    """Gives the next of its responses to each request, and never more tokens than a request may have."""

    def __init__(self, responses):
        self.responses, self.prompts = list(responses), []

    async def generate(self, request_id, *, prompt_ids, sampling_params, **media):
        from verl.workers.rollout.replica import TokenOutput

        self.prompts.append(list(prompt_ids))
        tokens = self.responses.pop(0)[: sampling_params.get("max_tokens")]
        return TokenOutput(token_ids=tokens, log_probs=[-1.0] * len(tokens))


@pytest.fixture(scope="session")
def _job(tmp_path_factory):
    from verl_compat.testing import tiny_job

    return tiny_job(tmp_path_factory.mktemp("job"), "data.max_prompt_length=1024", "data.max_response_length=1024")


@pytest.fixture
def config(_job):
    return copy.deepcopy(_job)


@pytest.fixture
def tokenizer(_job):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(_job.actor_rollout_ref.model.path)


@pytest.fixture
def servers(tokenizer):
    return lambda *texts: ScriptedServers(tokenizer.encode(text, add_special_tokens=False) for text in texts)


@pytest.fixture
def attach(tokenizer, servers):
    """Sets a loop up as a worker does, with a model that writes `texts`."""

    def attached(loop, config, *texts):
        loop.config, loop.tokenizer, loop.processor = config, tokenizer, None
        loop._trajectory = Trajectory(servers(*texts))
        return loop

    return attached
