"""What a kept verl and its project expect of the packages around them, and the newer packages no longer do.

Each mend is made in the neighbour, not in verl, because projects carry their own copies of verl's code.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from verl_compat.installed.patching import Patch, patch
from verl_compat.installed.protocols import Original

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: Names that the root of transformers 5 has lost, each with the name that does its work now.
_RENAMED = {"AutoModelForVision2Seq": "AutoModelForImageTextToText"}


@patch("transformers.utils.import_utils:_LazyModule.__getattr__")
def answer_older_names(look_up: Original, name: str) -> object:
    """transformers replaces its root module while it loads, so a name that is set on that module would be lost."""
    try:
        return look_up(name)
    except AttributeError:
        if name not in _RENAMED:
            raise
    return look_up(_RENAMED[name])


@patch("transformers.tokenization_utils_base:PreTrainedTokenizerBase.apply_chat_template")
def return_token_ids(apply: Original, *args: object, **options: object) -> object:
    """transformers 5 returns a dict by default. Its length is 2, so a filter on the length of prompts passes all."""
    return apply(*args, **{"return_dict": False, **options})


@patch("transformers.modeling_utils:PreTrainedModel.post_init")
def list_layers_to_wrap(post_init: Original) -> None:
    """transformers 5 makes a set of them, with classes that the model may not hold. The FSDP wrappers take neither."""
    post_init()
    model: PreTrainedModel = post_init.__self__  # type: ignore[attr-defined]
    held = {type(module).__name__ for module in model.modules()}
    model._no_split_modules = sorted(held.intersection(model._no_split_modules or ()))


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


PATCHES = (answer_older_names, return_token_ids, list_layers_to_wrap, make_loop_on_demand)


@cache
def install() -> None:
    """Mend each neighbour when this process imports it, or now if it has. This imports none of them."""
    for mend in PATCHES:
        wrapt.register_post_import_hook(partial(_apply, mend), mend.target.partition(":")[0])


def _apply(mend: Patch, _module: ModuleType) -> None:
    mend.apply()
