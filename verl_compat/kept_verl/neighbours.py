"""What a kept verl and its project expect of the packages around them, and the newer packages no longer do.

Where it can be, a mend is made in the neighbour and not in verl, because projects carry copies of verl's code.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import wrapt

from verl_compat.installed.packages import at_least
from verl_compat.installed.patching import Patch, patch
from verl_compat.kept_verl import text_models, vision_models


@patch("uvloop:EventLoopPolicy.get_event_loop")
def make_loop_on_demand(get_loop: Callable[[], asyncio.AbstractEventLoop]) -> asyncio.AbstractEventLoop:
    """Ray's workers use uvloop, which from 0.22 makes no loop for the main thread. verl 0.6.0 asks for one."""
    try:
        return get_loop()
    except RuntimeError:
        if threading.current_thread() is not threading.main_thread():
            raise
    asyncio.set_event_loop(asyncio.new_event_loop())
    return get_loop()


def _restore_product(_: ModuleType) -> None:
    """The megatron-core of verl 0.6 and 0.7.0 saves with `numpy.product`, which numpy 2 has only as `prod`."""
    import numpy

    vars(numpy).setdefault("product", numpy.prod)


@cache
def install() -> None:
    """Mend each module when this process imports it, or now if it has. This imports none of them."""
    wrapt.register_post_import_hook(lambda _: make_loop_on_demand.apply(), "uvloop")
    wrapt.register_post_import_hook(_restore_product, "megatron.core.dist_checkpointing")
    for mend in (*text_models.PATCHES, *vision_models.PATCHES):
        wrapt.register_post_import_hook(partial(_beside_transformers_5, mend), mend.target.partition(":")[0])


def _beside_transformers_5(mend: Patch, module: ModuleType) -> None:
    # A fork of verl may have dropped the function, and then it needs no mend.
    if mend.target.partition(":")[2].partition(".")[0] in vars(module) and at_least("transformers", 5):
        mend.apply()
