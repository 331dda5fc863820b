"""Ways that people write tools."""

import asyncio
import enum
import functools
import json

import pydantic
import pytest

from duplex import DuplexError, tool
from duplex.tools import Tool, as_tools


@tool(filler="Looking.", timeout_s=5)
def balance(account: str, currency: str = pydantic.Field(description="An ISO code.")) -> str:
    """An account's balance."""
    return f"{account} has 3 {currency}"


def test_a_bound_function_keeps_its_settings_unless_it_is_given_its_own():
    (kept,) = as_tools([functools.partial(balance, account="A")])
    (own,) = as_tools([tool(filler="Counting.")(functools.partial(balance, account="A"))])
    assert (kept.filler, own.filler) == ("Looking.", "Counting.")


async def test_a_pydantic_field_describes_a_parameter_and_is_not_its_default():
    (made,) = as_tools([functools.partial(balance, account="A")])
    assert made.parameters["properties"]["currency"]["description"] == "An ISO code."
    assert "currency: Field required" in (await made.run({}))[1]
    assert await made.run({"currency": "EUR"}) == ("A has 3 EUR", None)


def test_references_are_written_out():
    class Size(enum.Enum):
        SMALL = "small"

    class Drink(pydantic.BaseModel):
        size: Size = pydantic.Field(description="Of the cup.")

    def order(drinks: list[Drink], items: Size | None = None):
        pass

    schema = as_tools([order])[0].spec["parameters"]
    size = schema["properties"]["drinks"]["items"]["properties"]["size"]
    assert (size["enum"], size["description"]) == (["small"], "Of the cup.")
    assert schema["properties"]["items"]["anyOf"][0]["enum"] == ["small"] and "$" not in json.dumps(schema)
    assert Tool("order", schema=schema).parameters == schema  # as when a client sends it on
    older = {"properties": {"a": {"allOf": [{"$ref": "#/definitions/A"}], "title": "a"}}, "definitions": {"A": size}}
    assert Tool("order", schema=older).parameters == {"type": "object", "properties": {"a": size | {"title": "a"}}}


@pytest.mark.parametrize(
    "first",
    [
        {"items": {"$ref": "#/$defs/0"}},
        {"$ref": "#/$defs/1"},
        {"$ref": "https://schemas.test/a"},
        {"$ref": "#/$defs/missing"},
        {"$ref": 7},
        {"allOf": 7},
        {"contains": {"$ref": "#/$defs/40"}},
    ],
    ids=["circular", "explosive", "remote", "dangling", "a number", "malformed", "out of reach"],
)
def test_a_schema_whose_references_cannot_be_written_out_is_kept_whole(first):
    doubling = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(1, 40)}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": {"0": first, "40": {}} | doubling}
    assert Tool("odd", schema=schema).parameters == schema


def test_a_generator_is_refused_since_calling_it_would_run_nothing():
    async def search(query: str):
        yield query

    def count():
        yield 1

    for function in (search, count):
        with pytest.raises(DuplexError, match="must return its result"):
            as_tools([function])


async def test_a_tool_whose_own_work_was_cancelled_still_gives_a_result():
    async def fetch():
        work = asyncio.create_task(asyncio.sleep(60))
        work.cancel()
        await work

    assert await as_tools([fetch])[0].run({}) == (None, "It was cancelled. It may still have taken effect.")


async def test_cancelling_a_run_is_not_taken_for_the_tools_fault():
    async def wait():
        await asyncio.sleep(60)

    running = asyncio.create_task(as_tools([wait])[0].run({}))
    await asyncio.sleep(0)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
