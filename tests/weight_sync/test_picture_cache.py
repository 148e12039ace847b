"""vLLM's own hash of a picture, in a server of a verl that does not empty the cache of encoded pictures."""

import asyncio
from types import SimpleNamespace

import pytest
from one_engine import patches_undone
from pictures import picture

from verl_compat.installed import traits
from verl_compat.weight_sync import picture_cache

pytestmark = [pytest.mark.verl, pytest.mark.engines]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_picture_is_reused_only_until_the_next_sync(prefix_caching):
    if traits.CLEARS_PICTURE_CACHE:
        pytest.skip("this release empties the cache itself")
    from vllm.multimodal.hasher import MultiModalHasher

    async def reset():
        return True

    cache = SimpleNamespace(cache_config=SimpleNamespace(enable_prefix_caching=prefix_caching))
    server = SimpleNamespace(engine=SimpleNamespace(vllm_config=cache, reset_prefix_cache=reset))
    with patches_undone():
        picture_cache.hold_server(server)
        first, second = (MultiModalHasher.hash_kwargs(image=picture("red")) for _ in range(2))
        assert (first == second) == prefix_caching
        assert asyncio.run(server.engine.reset_prefix_cache())
        picture_cache.hold_server(server)
        assert MultiModalHasher.hash_kwargs(image=picture("red")) not in (first, second)
