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
    config = omega_conf_to_dataclass(shared.rollout)
    return lambda mode="standalone": CpuServer(shared.model.path, config, 0, mode, [])


def replies(server, prompts, **params):
    async def ask():
        return await asyncio.gather(*(server.generate("id", prompt, {**PARAMS, **params}) for prompt in prompts))

    return [reply.token_ids for reply in asyncio.run(ask())]


def test_samples_differ_and_do_not_depend_on_the_order_of_arrival(new_server):
    a1, a2, b = replies(new_server(), [[1], [1], [2]])
    assert a1 != a2
    assert replies(new_server(), [[2], [1], [1]]) == [b, a1, a2]
    server = new_server()
    assert (
        replies(server, [[1]], top_k=1) == replies(server, [[1]], top_p=1e-6) == replies(server, [[1]], temperature=0)
    )


def test_a_scripted_reply_answers_only_the_last_message(new_server):
    server = new_server()
    server.configure(replies={"add": "<tool_call>"})
    asked = [{"role": "user", "content": "add"}]
    chats = [asked, [*asked, {"role": "tool", "content": "3"}]]
    texts = [server.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    scripted, free = map(server.tokenizer.decode, replies(server, map(server.tokenizer.encode, texts)))
    assert scripted == "<tool_call><|im_end|>" != free


def test_an_abort_ends_running_requests_and_holds_new_ones(new_server):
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


def test_a_hybrid_server_needs_weights_and_to_be_awake(new_server):
    hybrid, standalone = new_server("hybrid"), new_server()
    assert hybrid.status()["checksum"] != standalone.status()["checksum"]
    hybrid.load_weights({name: weight.bfloat16() for name, weight in standalone.weights().items()}, 3)
    assert (hybrid.status()["checksum"], hybrid.status()["version"]) == (standalone.status()["checksum"], 3)
    hybrid.configure(drop_updates=True)
    hybrid.load_weights(new_server("hybrid").weights(), 4)
    assert (hybrid.status()["checksum"], hybrid.status()["version"]) == (standalone.status()["checksum"], 4)
    asyncio.run(hybrid.sleep())
    with pytest.raises(RuntimeError, match="asleep"):
        replies(hybrid, [[1]])
