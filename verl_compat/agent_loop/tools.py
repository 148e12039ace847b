"""A Python function as a tool: its schema, and a call that always gives the model a text."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial, wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_type_hints, overload

from verl_compat.agent_loop import deadline

if TYPE_CHECKING:
    from pydantic import BaseModel

Function = TypeVar("Function", bound=Callable[..., object])

DEFAULT_TIMEOUT = 60.0
# The section runs for as long as its lines are indented.
_ARGS_SECTION = re.compile(r"^(?:Args|Arguments):[ \t]*\n((?:(?:[ \t].*)?(?:\n|\Z))+)", re.MULTILINE)


class ToolError(Exception):
    """A call gave no result. The model reads the message."""


class ToolTimeoutError(ToolError):
    """A call was given up."""


@overload
def tool(function: Function, /, *, name: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> Function: ...
@overload
def tool(*, name: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> Callable[[Function], Function]: ...
def tool(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, timeout: float = DEFAULT_TIMEOUT
) -> Callable[..., object]:
    """Make a plain or `async` function a tool for `tools=`. Your own code can still call it.

    The model sees `name`, the docstring, and each parameter's type and default. An `Args:` section of the docstring
    describes the parameters. A call that takes more than `timeout` seconds gives the model an error.
    """
    if function is None:
        return partial(tool, name=name, timeout=timeout)
    Tool(function, name, timeout)

    def call(*args: object, **options: object) -> object:
        return function(*args, **options)

    async def call_async(*args: object, **options: object) -> object:
        return await function(*args, **options)

    # A function under the same name, so that it is still a method in a class, and is still pickled by name.
    marked = wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
    vars(marked)["_as_tool"] = {"name": name, "timeout": timeout}
    return marked


def describe(functions: Sequence[Callable[..., object]]) -> dict[str, Tool]:
    """What `tools=` was given, by name."""
    # They are read more than once, and their order is part of the prompt.
    if isinstance(functions, str) or not isinstance(functions, Sequence):
        raise TypeError(f"tools must be a list of functions, not {functions!r:.80}.")
    tools: dict[str, Tool] = {}
    for function in functions:
        each = Tool(function, **getattr(function, "_as_tool", {}))
        if tools.setdefault(each.name, each) is not each:
            raise TypeError(f"Two tools are called {each.name}. Rename one, or use @tool(name=...).")
    return tools


class Tool:
    def __init__(self, function: Callable[..., object], name: str | None = None, timeout: float = DEFAULT_TIMEOUT):
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise TypeError(f"A tool is a function or a method, not {function!r:.80}. Write a def that calls it.")
        name, inner = name or function.__name__, inspect.unwrap(function)
        if not re.fullmatch(r"[\w.-]+", name):
            raise TypeError(f"A model cannot call a tool named {name!r}. Use letters, digits and _ in name=.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise TypeError(f"The timeout of the tool {name} is {timeout!r}. Give a number of seconds above 0.")
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"The tool {name} yields. It must return its result.")
        if not inspect.getdoc(function):
            raise TypeError(f"The tool {name} needs a docstring, which tells the model what it does.")
        self.function, self.name, self.timeout = function, name, timeout

    def schema(self) -> dict[str, Any]:
        """In OpenAI's form, which chat templates take."""
        from pydantic import PydanticUserError
        from pydantic.json_schema import GenerateJsonSchema

        class WithoutTitles(GenerateJsonSchema):
            def field_title_should_be_set(self, schema: object) -> bool:
                return False

        try:
            found = self._arguments.model_json_schema(schema_generator=WithoutTitles)
        except (NameError, PydanticUserError) as error:
            cause = str(error).splitlines()[0].partition(". ")[0]
            raise TypeError(f"A model cannot write the arguments of the tool {self.name} as JSON: {cause}.") from error
        description, notes = _read_docstring(inspect.getdoc(self.function) or "", found["properties"])
        parameters = {
            "type": "object",
            "properties": {name: {**each, **notes.get(name, {})} for name, each in found["properties"].items()},
            "required": found.get("required", []),
            **({"$defs": found["$defs"]} if "$defs" in found else {}),
        }
        function = {"name": self.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    async def call(self, arguments: Mapping[str, object]) -> str:
        """The result as text. Raises ToolError."""
        outcome = await deadline.run(partial(self.function, **self._checked(arguments)), self.timeout)
        if outcome is None:
            raise ToolTimeoutError(f"{self.name} took more than {self.timeout:g} seconds.")
        try:
            result = outcome.result()
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)
        except BaseException as error:  # A tool's sys.exit() must not end the worker.
            raise ToolError(f"{self.name} raised {type(error).__name__}: {error}") from error

    def __getstate__(self) -> dict[str, object]:
        """In another process, the names in a script's annotations may mean nothing."""
        return {"function": self.function, "name": self.name, "timeout": self.timeout, "_fields": self._fields}

    @cached_property
    def _fields(self) -> dict[str, tuple[object, object]]:
        """Each parameter's type and default."""
        # Without the return type, which may be imported only for type checkers.
        given = {name: hint for name, hint in self.function.__annotations__.items() if name != "return"}
        names = getattr(inspect.unwrap(self.function), "__globals__", {})
        hints = get_type_hints(SimpleNamespace(__annotations__=given), names, include_extras=True)
        fields = {}
        for name, each in inspect.signature(self.function).parameters.items():
            if name not in hints or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise TypeError(f"A model gives arguments by name and type. Write `{each}` of {self.name} as `a: int`.")
            fields[name] = hints[name], ... if each.default is each.empty else each.default
        return fields

    @cached_property
    def _arguments(self) -> type[BaseModel]:
        from pydantic import ConfigDict, Field, create_model

        # By alias, since pydantic keeps some names for itself.
        fields: dict[str, Any] = {
            f"field_{name}": (Annotated[hint, Field(alias=name)], default)
            for name, (hint, default) in self._fields.items()
        }
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    def _checked(self, arguments: Mapping[str, object]) -> dict[str, object]:
        from pydantic import ValidationError
        from pydantic.fields import FieldInfo

        given: dict[str, Any] = dict(arguments)
        try:
            try:
                checked = self._arguments.model_validate(given)
            except ValidationError as error:
                # In a call that is written as XML, every value is a text.
                for name in {problem["loc"][0] for problem in error.errors()} & given.keys():
                    with suppress(TypeError, ValueError, RecursionError):
                        given[name] = json.loads(given[name])
                checked = self._arguments.model_validate(given)
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ToolError(f"Wrong arguments for {self.name}. {problems}.") from None
        # For `a: int = Field(1)`, Python's own default is the Field.
        names = (name for name, (_, default) in self._fields.items() if name in given or isinstance(default, FieldInfo))
        return {name: getattr(checked, f"field_{name}") for name in names}


def _read_docstring(text: str, names: Iterable[str]) -> tuple[str, dict[str, dict[str, str]]]:
    """The text without its `Args:` section, and what that says of each parameter."""
    if not (section := _ARGS_SECTION.search(text)) or not names:
        return text, {}
    _, *parts = re.split(rf"^\s+({'|'.join(names)})(?: \(.*?\))?:", section[1], flags=re.MULTILINE)
    notes = {name: {"description": " ".join(note.split())} for name, note in zip(parts[::2], parts[1::2], strict=True)}
    return text.replace(section[0], "").strip(), notes


def _plain(value: Any) -> object:
    """For what JSON lacks: NumPy's and torch's values as numbers, and any other as its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
