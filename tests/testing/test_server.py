"""The CPU server as a plain object."""

import asyncio

import pytest

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.7.1", "0.9.1")]
PARAMS = {"temperature": 1.0, "logprobs": True}


@pytest.fixture
def new_server(tiny_job):
    from verl.utils.config import omega_conf_to_dataclass

    from verl_compat.testing.backend.server import CpuServer

    shared = tiny_job().actor_rollout_ref

    def new(mode="standalone", load_format="auto"):
        shared.rollout.load_format = load_format
        return CpuServer(shared.model.path, omega_conf_to_dataclass(shared.rollout), 0, mode, [])

    return new


def responses(server, prompts, **params):
    async def ask():
        return await asyncio.gather(*(server.generate("id", prompt, {**PARAMS, **params}) for prompt in prompts))

    return [response.token_ids for response in asyncio.run(ask())]


def test_samples_differ_and_do_not_depend_on_the_order_of_arrival(new_server):
    a1, a2, b = responses(new_server(), [[1], [1], [2]])
    assert a1 != a2
    assert responses(new_server(), [[2], [1], [1]]) == [b, a1, a2]
    server = new_server()
    assert (
        responses(server, [[1]], top_k=1)
        == responses(server, [[1]], top_p=1e-6)
        == responses(server, [[1]], temperature=0)
    )


def test_a_scripted_response_answers_only_the_last_message(new_server):
    server = new_server()
    server.configure(replies={"add": "<tool_call>"})
    asked = [{"role": "user", "content": "add"}]
    chats = [asked, [*asked, {"role": "tool", "content": "3"}]]
    texts = [server.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    scripted, free = map(server.tokenizer.decode, responses(server, map(server.tokenizer.encode, texts)))
    assert scripted == "<tool_call><|im_end|>" != free


def test_an_abort_ends_running_requests_and_holds_new_ones(new_server):
    from verl.workers.rollout.replica import TokenOutput

    if "stop_reason" not in TokenOutput.model_fields:
        pytest.skip("this release's responses do not say why they stopped")

    async def scenario(server):
        running = asyncio.create_task(server.generate("a", [1], PARAMS))
        await asyncio.sleep(0)
        await server.abort_all_requests()
        held = asyncio.create_task(server.generate("b", [1], PARAMS))
        assert ((await running).stop_reason, len((await running).token_ids)) == ("aborted", 1)
        await asyncio.sleep(0.05)
        assert not held.done()
        await server.resume_generation()
        assert (await held).stop_reason == "completed"

    asyncio.run(scenario(new_server()))


def trained(tiny_job):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_job().actor_rollout_ref.model.path).state_dict()


@pytest.mark.parametrize("mode", ["hybrid", "standalone"])
def test_the_weights_are_random_until_the_first_sync(new_server, tiny_job, mode):
    server, loaded = new_server(mode, load_format="dummy"), new_server()
    assert server.status()["checksum"] != loaded.status()["checksum"]
    server.load_weights({name: weight.bfloat16() for name, weight in trained(tiny_job).items()}, 3)
    assert (server.status()["checksum"], server.status()["version"]) == (loaded.status()["checksum"], 3)
    server.configure(drop_updates=True)
    server.load_weights(new_server(load_format="dummy").weights(), 4)
    assert (server.status()["checksum"], server.status()["version"]) == (loaded.status()["checksum"], 4)
    server.load_weights({}, None)
    assert server.status()["version"] == 4


def test_sleep_loses_the_weights_and_forgives_no_misuse(new_server):
    server = new_server("hybrid")
    with pytest.raises(RuntimeError, match="already awake"):
        asyncio.run(server.wake_up())
    asyncio.run(server.sleep())
    for misuse in (lambda: asyncio.run(server.sleep()), lambda: responses(server, [[1]])):
        with pytest.raises(RuntimeError, match="asleep"):
            misuse()
    with pytest.raises(RuntimeError, match="asleep"):
        server.load_weights({}, 1)
    asyncio.run(server.wake_up())
    assert not any(weight.any() for weight in server.weights().values())


def test_the_prefix_cache_outlives_a_sync_until_it_is_cleared(new_server):
    def log_prob(server):
        return asyncio.run(server.generate("id", list(range(100)), {**PARAMS, "temperature": 0})).log_probs[0]

    server, other = new_server(), new_server(load_format="dummy")
    log_prob(server)
    server.load_weights(other.weights(), 1)
    assert log_prob(server) != pytest.approx(log_prob(other), abs=1e-4)
    asyncio.run(server.clear_kv_cache())
    assert log_prob(server) == pytest.approx(log_prob(other), abs=1e-4)


def test_experts_arrive_one_by_one_as_in_the_checkpoint(tmp_path):
    import torch
    from safetensors.torch import load_file

    from verl_compat.testing.backend.engine import StrictEngine
    from verl_compat.testing.model import write_moe_model

    path = str(write_moe_model(tmp_path))
    engine, stored = StrictEngine(path, "dummy"), load_file(tmp_path / "model.safetensors")
    engine.load_weights(stored)
    torch.testing.assert_close(engine.model.state_dict(), StrictEngine(path, "auto").model.state_dict())
    # vLLM passes over this form without a word.
    with pytest.raises(KeyError, match="gate_up_proj"):
        engine.load_weights({"model.layers.0.mlp.experts.gate_up_proj": torch.zeros(4, 48, 32)})
    with pytest.raises(ValueError, match="shape"):
        engine.load_weights({"model.layers.0.mlp.experts.0.up_proj.weight": torch.zeros(1, 32)})
