"""A function as a tool: what the model is told of it, and what it gets back."""

from __future__ import annotations

import asyncio
import enum
import pickle
import sys
import threading
import time
from typing import Literal

import pytest

from verl_compat import tool
from verl_compat.agent_loop.tools import ToolError, ToolTimeoutError, describe


def with_pydantic(test):
    return pytest.mark.verl(pytest.mark.sampled("0.6.0", "0.9.1")(test))


class Unit(enum.Enum):
    METRE = "m"


@tool
def measure(json: str, places: list[int] | None = None, unit: Unit = Unit.METRE, *, side: Literal["a", "b"] = "a"):
    """Measure a thing.

    Args:
        json: Its name.
        places (list): Where, as in
            note: the middle.

    Returns:
        What it was given.
    """
    return [json, places, unit.value, side]


def only(function):
    (described,) = describe([function]).values()
    return described


def call(function, **arguments):
    return asyncio.run(only(function).call(arguments))


def documented(function):
    function.__doc__ = "Does it."
    return function


def test_a_tool_is_still_a_function_or_a_method():
    class Shop:
        price = 3

        @tool(name="cost", timeout=5)
        async def total(self, count: int):
            """Says the price."""
            return self.price * count

    assert measure("x") == ["x", None, "m", "a"]
    assert asyncio.run(Shop().total(2)) == 6
    assert [(each.name, each.timeout) for each in describe([Shop().total, measure]).values()] == [
        ("cost", 5),
        ("measure", 60),
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tool("name"), "function or a method"),
        (lambda: tool(documented(lambda: 1)), "named '<lambda>'"),
        (lambda: tool(lambda: 1, name="a"), "needs a docstring"),
        (lambda: tool(documented(lambda: (yield)), name="a"), "yields"),
        (lambda: tool(measure, timeout=0), "above 0"),
        (lambda: describe(measure), "list of functions"),
        (lambda: describe({measure}), "list of functions"),
        (lambda: describe(iter([measure])), "list of functions"),
        (lambda: describe([measure, measure]), "Two tools"),
    ],
)
def test_what_is_no_tool_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        make()


@with_pydantic
def test_the_schema_comes_from_the_signature_and_the_docstring():
    function = only(measure).schema()["function"]
    assert function["description"] == "Measure a thing.\n\nReturns:\n    What it was given."
    properties = function["parameters"]["properties"]
    assert (list(properties), function["parameters"]["required"]) == (["json", "places", "unit", "side"], ["json"])
    assert properties["json"] == {"type": "string", "description": "Its name."}
    assert properties["places"]["description"] == "Where, as in note: the middle."
    assert properties["side"] == {"default": "a", "enum": ["a", "b"], "type": "string"}
    assert function["parameters"]["$defs"]["Unit"]["enum"] == ["m"]


@with_pydantic
def test_arguments_that_a_model_cannot_write_are_refused():
    def untyped(a): ...
    def starred(*a: int): ...
    def thread(a: threading.Thread): ...
    def unknown(a: Missing): ...  # noqa: F821

    for function in (untyped, starred, thread, unknown):
        with pytest.raises(TypeError, match=function.__name__):
            only(documented(function)).schema()


@with_pydantic
def test_arguments_are_checked_and_given_their_types():
    assert call(measure, json="[1]", places="[2]", unit="m") == '["[1]", [2], "m", "a"]'
    with pytest.raises(ToolError) as refused:
        call(measure, places=["x"], size=1)
    assert [problem.partition(":")[0] for problem in str(refused.value).split("; ")] == [
        "Wrong arguments for measure. json",
        "places.0",
        "size",
    ]


@with_pydantic
def test_a_default_may_be_a_field_of_pydantic():
    from pydantic import Field

    def double(number: int = Field(4, gt=0)):
        return 2 * number

    assert (call(documented(double)), call(double, number=1)) == ("8", "2")


@with_pydantic
def test_a_result_becomes_text():
    import numpy as np

    for result, text in (("é", "é"), (None, "null"), ({"é": np.int64(3)}, '{"é": 3}'), ([1j], '["1j"]')):

        def give():
            return result  # noqa: B023

        assert call(documented(give)) == text


@with_pydantic
@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(2), TimeoutError("own"), asyncio.CancelledError("c")])
def test_whatever_a_tool_raises_is_an_error_for_the_model(error):
    def plain():
        raise error

    async def awaited():
        raise error

    for function in (plain, awaited):
        with pytest.raises(ToolError) as raised:
            call(documented(function))
        assert str(raised.value) == f"{function.__name__} raised {type(error).__name__}: {error}"


@with_pydantic
def test_tools_that_hang_are_given_up_and_hold_up_no_other():
    release, ended = threading.Event(), []

    def blocks():
        release.wait()

    def spins():
        try:
            while not release.is_set():
                time.sleep(0.001)
        finally:
            ended.append("spins")

    async def waits():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append("waits")

    async def blocks_its_loop():
        release.wait()

    async def works():
        return "ok"

    try:
        for function in (spins, waits, blocks, blocks_its_loop):
            with pytest.raises(ToolTimeoutError, match=rf"{function.__name__} took more than 0\.2 seconds"):
                call(tool(documented(function), timeout=0.2))
        assert sorted(ended) == ["spins", "waits"]
        assert call(documented(works)) == "ok"
    finally:
        release.set()


@with_pydantic
def test_a_tool_reaches_a_node_that_lacks_its_modules(tmp_path, monkeypatch):
    from verl_compat.cluster import shipping

    (tmp_path / "shop_prices.py").write_text("def price(): return 3")
    (tmp_path / "shop_tools.py").write_text(
        "from __future__ import annotations\nfrom typing import Literal\nimport shop_prices, verl_compat\n"
        "@verl_compat.tool\ndef cost(count: Literal[2]):\n 'Says it.'\n return count * shop_prices.price()"
    )
    with monkeypatch.context() as driver:
        driver.syspath_prepend(tmp_path)
        cost = __import__("shop_tools").cost
        assert pickle.loads(shipping.pickled(only(cost), cost)).function is cost
        sent = shipping.pickled(only(cost), cost, whole=["shop_tools", "shop_prices"])
    del sys.modules["shop_tools"], sys.modules["shop_prices"]
    assert asyncio.run(pickle.loads(sent).call({"count": 2})) == "6"
