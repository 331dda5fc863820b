"""Functions that a chat model may call."""

import asyncio
import contextlib
import enum
import functools
import inspect
import json
import re
import string
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol, TypeVar, overload

from duplex.errors import DuplexError
from duplex.system.failures import log_failure
from duplex.system.threads import is_out_of_threads, on_own_thread

TIMEOUT_S = 30.0
MAX_TIMEOUT_S = 3600
MAX_TOOLS = 128
MAX_SPEC_CHARS = 20_000
MAX_RESULT_CHARS = 4000  # more would push the conversation out of the history
MAX_GROWTH = 8  # times its own size, by which writing its references out may enlarge a schema
SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf", "not")
FAILED = "It failed. It may still have taken effect."
DECLINED = "The user did not say yes, so it was not done."
TICK_S = 0.25

F = TypeVar("F", bound=Callable[..., Any])


class ToolError(Exception):
    """Raise it in a tool to tell the model what went wrong. No other exception's text reaches the model."""


class Caller(Protocol):
    """The person on the call, as a running tool needs them."""

    @property
    def away(self) -> bool:
        """They have not connected yet, or have left the line and may come back."""

    @property
    def is_occupied(self) -> bool:
        """They are listening to a cue, or answering a question."""

    async def agrees(self, question: str, tool: "Tool") -> bool: ...


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    schema: "dict[str, Any] | Signature" = field(default_factory=dict)  # of its parameters
    filler: str | None = None  # None: a stock one, if the tool turns out to be slow
    timeout_s: float = TIMEOUT_S
    private: bool = False  # only the model sees its arguments and its result
    invoke: Callable[[dict[str, Any]], Awaitable[Any]] | None = None  # None for a tool that the client runs
    ends_reply: bool = False  # the reply does not wait for the client's result: the client asks for another
    confirm: str | None = None  # a question with its arguments in braces. It runs only after a yes

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{1,128}", self.name, re.ASCII):
            raise _invalid(f"A tool's name is letters, digits, _ and -, and {self.name[:60]!a} is not.")
        if not isinstance(self.filler, str | None):
            raise _invalid(f"The tool {self.name}'s filler must be text.")
        if not isinstance(self.timeout_s, int | float) or not 0 < self.timeout_s <= MAX_TIMEOUT_S:
            raise _invalid(f"The tool {self.name}'s timeout_s must be above 0 and at most {MAX_TIMEOUT_S}.")
        _check_size(self.name, [self.description, self.filler, self.schema if isinstance(self.schema, dict) else None])
        if self.confirm is not None:
            _check_question(self.name, self.confirm, self.schema.names if isinstance(self.schema, Signature) else [])

    @property
    def opening_filler(self) -> str | None:
        """What covers its start. If it asks first, its filler comes after the yes."""
        return self.filler if self.confirm is None else ""

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """A JSON Schema, in the form that most servers take. OpenAI refuses one with no `properties`."""
        schema = self.schema if isinstance(self.schema, dict) else self.schema.validator[1]
        room = MAX_SPEC_CHARS - len(json.dumps([self.description, self.filler, schema]))
        return {"type": "object", "properties": {}} | _without_references(schema, room)

    @property
    def spec(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    @property
    def timed_out(self) -> str:
        return f"No result came within {self.timeout_s:g} s. It may still have taken effect."

    async def run(self, arguments: dict[str, Any], caller: Caller | None = None) -> tuple[str | None, str | None]:
        """The result and the error, one of which is None. It does not wait for a tool that ignores its cancellation."""
        if refusal := await self._refusal(arguments, caller):
            return None, refusal
        task = asyncio.create_task(self._outcome(arguments))
        try:
            await wait_for_tool(task, self.timeout_s, caller)
        finally:
            task.cancel()
        if not task.done():
            return None, self.timed_out
        return (None, "It was cancelled. It may still have taken effect.") if task.cancelled() else task.result()

    async def _refusal(self, arguments: dict[str, Any], caller: Caller | None) -> str | None:
        """The question has the arguments as the function will get them: converted, and with its defaults."""
        if self.confirm is None:
            return None
        assert isinstance(self.schema, Signature)
        try:
            question = self.confirm.format_map({k: _spoken(v) for k, v in self.schema.validate(arguments).items()})
        except ToolError as error:
            return _clipped(str(error))
        except Exception:
            log_failure("The question of the tool %s failed", self.name)
            return "It could not be confirmed, so it was not run."
        return None if caller and await caller.agrees(question, self) else DECLINED

    async def _outcome(self, arguments: dict[str, Any]) -> tuple[str | None, str | None]:
        assert self.invoke
        try:
            value = await self.invoke(arguments)
            return _clipped(value if isinstance(value, str) else _to_json(value)), None
        except ToolError as error:
            return None, _clipped(str(error))
        except (Exception, SystemExit):
            log_failure("The tool %s failed", self.name)
            return None, FAILED


async def wait_for_tool(result: asyncio.Future[Any], timeout_s: float, caller: Caller | None) -> None:
    """Time does not count while it may be the caller that the tool is waiting for."""
    clock = asyncio.get_running_loop().time
    while timeout_s > 0 and not result.done():
        began = clock()
        await asyncio.wait([result], timeout=min(TICK_S, timeout_s))
        if not (caller and (caller.away or caller.is_occupied)):
            timeout_s -= clock() - began


def _check_question(name: str, question: Any, parameters: list[str]) -> None:
    try:
        fields = [
            re.split(r"[.[]", each)[0] for _, each, _, _ in string.Formatter().parse(question) if each is not None
        ]
    except (TypeError, ValueError):
        fields = [""]
    if not set(fields) <= set(parameters) or not question.strip():
        known = ", ".join(f"{{{each}}}" for each in parameters) or "nothing"
        raise _invalid(f"The tool {name}'s confirm must be a question, which may have {known} in braces.")


def _spoken(value: Any) -> Any:
    if isinstance(value, list | tuple | set):
        return ", ".join(str(_spoken(each)) for each in value)
    return value.value if isinstance(value, enum.Enum) else value


def being_cancelled() -> bool:
    """CancelledError also comes from awaiting other work that was cancelled, which is an ordinary failure."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _invalid(message: str) -> DuplexError:
    return DuplexError("invalid_option", message)


def _clipped(text: str) -> str:
    text = text.encode("utf-8", "replace").decode()
    return text if len(text) <= MAX_RESULT_CHARS else f"{text[:MAX_RESULT_CHARS]} [cut short]"


def _to_json(value: Any) -> str:
    import pydantic_core

    return pydantic_core.to_json(value, fallback=str, inf_nan_mode="strings").decode()


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, filler: str | None = None, timeout_s: float = TIMEOUT_S, private: bool = False, confirm: str | None = None
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    filler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    private: bool = False,
    confirm: str | None = None,
) -> Any:
    """Give a tool its settings. A plain typed function with a docstring is a tool without this.

    The agent says `filler` while the tool runs. After `timeout_s` the model is told that no result came.
    Only the model sees a `private` tool's arguments and result. With `confirm`, a question that has the arguments in
    braces, it runs only after the caller's yes.
    """

    def decorate(function: F) -> F:
        settings = {"filler": filler, "timeout_s": timeout_s, "private": bool(private), "confirm": confirm}
        vars(function)["_duplex_tool"] = settings
        return function

    return decorate(function) if function else decorate


def as_tools(given: Sequence[Any]) -> tuple[Tool, ...]:
    tools = tuple(each if isinstance(each, Tool) else _from_function(each) for each in given)
    if len(tools) > MAX_TOOLS or len({each.name for each in tools}) < len(tools):
        raise _invalid(f"A call takes at most {MAX_TOOLS} tools, each with a name of its own.")
    return tools


async def build_schemas(tools: Sequence[Tool]) -> None:
    """Ahead of their first use. Each takes over a millisecond, so other calls get a turn between them."""
    for each in tools:
        if isinstance(each.schema, Signature) and "validator" not in vars(each.schema):
            _ = each.parameters
            await asyncio.sleep(0.001)  # with 0, this thread would keep the interpreter from the worker


def parse_arguments(text: str) -> dict[str, Any] | None:
    """None unless it is a JSON object that can be written out again. Python reads NaN, and takes 1e999 for infinity."""
    try:
        json.dumps(value := json.loads(text or "{}"), allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def map_schema(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy in which each schema is changed, the innermost first. Defaults and enums are only data."""
    if isinstance(schema, list):
        return [map_schema(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: map_schema(schema[key], change) for key in SUBSCHEMAS if key in schema}
    if isinstance(properties := schema.get("properties"), dict):
        inner["properties"] = {name: map_schema(each, change) for name, each in properties.items()}
    return change(schema | inner)


def _without_references(schema: dict[str, Any], room: int) -> dict[str, Any]:
    """Ollama drops `$ref`, and small models do not follow it.

    A schema that would grow by more than `room` characters, as one that contains itself would, is left as it is.
    """
    bare = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
    size = len(json.dumps(schema))
    room = min(room + size - len(json.dumps(bare)), MAX_GROWTH * size)

    def write_out(part: dict[str, Any]) -> dict[str, Any]:
        nonlocal room
        part = part.copy()
        if len(part.get("allOf", ())) == 1 and not part["allOf"][0].keys() & part.keys() - {"title", "description"}:
            part = part.pop("allOf")[0] | part  # how older drafts give a reference a description
        if "$ref" not in part:
            return part
        document, *path = part.pop("$ref").split("/")
        target = {"#": schema}[document]
        for step in path:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        if (room := room - len(json.dumps(target))) < 0:
            raise ValueError
        return {**map_schema(target, write_out), **part}

    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if '"$ref":' not in json.dumps(plain := map_schema(bare, write_out)):
            return dict(plain)
    return schema


def _check_size(name: str, described: Any) -> None:
    with contextlib.suppress(ValueError):
        if len(json.dumps(described, allow_nan=False)) <= MAX_SPEC_CHARS:
            return
    raise _invalid(f"The tool {name}'s description and schema must be JSON of under {MAX_SPEC_CHARS} characters.")


class Signature:
    """A function's parameters. Their validator is built when it is first needed."""

    def __init__(self, name: str, parameters: list[inspect.Parameter]) -> None:
        self._name, self._parameters = name, parameters
        self.names = [each.name for each in parameters]

    @functools.cached_property
    def validator(self) -> tuple[Any, dict[str, Any]]:
        """A pydantic model, and its schema."""
        import pydantic

        # Aliases, since a parameter may share its name with one of pydantic's own, such as `schema`.
        fields: dict[str, Any] = {
            f"p{i}": (
                Annotated[Any if each.annotation is each.empty else each.annotation, pydantic.Field(alias=each.name)],
                ... if each.default is each.empty else each.default,
            )
            for i, each in enumerate(self._parameters)
        }
        try:
            model = pydantic.create_model(self._name, __config__={"extra": "forbid"}, **fields)
            schema = json.loads(_to_json(model.model_json_schema()))
        except (TypeError, NameError, ValueError, pydantic.PydanticUserError) as error:
            raise _unusable(self._name, error) from None
        _check_size(self._name, schema)
        return model, schema

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        import pydantic

        try:
            values = self.validator[0].model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ToolError(f"The arguments are wrong, so it was not run. {'; '.join(faults)}.") from None
        return {each.name: getattr(values, f"p{i}") for i, each in enumerate(self._parameters)}


def _unusable(name: str, why: object) -> DuplexError:
    return _invalid(f"{name} cannot be a tool: {str(why).splitlines()[0]}.")


def _signature(function: Any, named: Any) -> Signature:
    """Calls that have the same function share it."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise _unusable(named.__name__, "it must return its result, not yield it")
    try:
        found = inspect.signature(function, eval_str=True).parameters.values()
    except (TypeError, NameError, ValueError) as error:
        raise _unusable(named.__name__, error) from None
    bound = getattr(function, "keywords", {})  # by `partial`: the app's to choose, and not the model's
    parameters = [each for each in found if each.name not in bound]
    if odd := [each.name for each in parameters if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]:
        raise _unusable(named.__name__, f"{odd[0]} cannot be passed by name")
    plain = getattr(named, "__func__", named)
    known: dict[tuple[str, ...], Signature] = (
        vars(plain).setdefault("_duplex_signatures", {}) if inspect.isfunction(plain) else {}
    )
    key = named.__name__, *(each.name for each in parameters)
    return known.setdefault(key, Signature(named.__name__, parameters))


def _from_function(function: Any) -> Tool:
    named = function.func if isinstance(function, functools.partial) else function
    if not callable(function) or not hasattr(named, "__name__"):
        raise _invalid(f"A tool is a function, not {type(function).__name__}.")
    signature = _signature(function, named)

    async def invoke(arguments: dict[str, Any]) -> Any:
        call = functools.partial(function, **signature.validate(arguments))
        if inspect.iscoroutinefunction(function):
            return await call()
        if is_out_of_threads():
            raise ToolError("Too many tools are stuck on this server, so it was not run.")
        result = await on_own_thread(call)
        return await result if inspect.isawaitable(result) else result

    settings = getattr(function, "_duplex_tool", None) or getattr(named, "_duplex_tool", {})
    return Tool(named.__name__, inspect.getdoc(named) or "", signature, invoke=invoke, **settings)
