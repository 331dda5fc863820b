"""What a small model and a transcriber need of a tool's JSON Schema. A client's may be malformed at any depth."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

NULL = {"type": "null"}
MAX_DEPTH = 16  # what lies deeper is left as it is
BRANCHES = ("anyOf", "oneOf", "allOf")


def plain(schema: Any, depth: int = 0) -> Any:
    """In the form that small models were trained on: no titles, and no null for an argument that can be left out."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return schema
    kept = {key: value for key, value in schema.items() if key not in ("title", "$schema")}
    if kept.get("additionalProperties") is False and kept.get("properties"):
        del kept["additionalProperties"]
    if properties := properties_of(schema):
        required = required_of(schema)
        kept["properties"] = {
            name: plain(each if name in required else _without_null(each), depth + 1)
            for name, each in properties.items()
        }
    if "items" in kept:
        kept["items"] = plain(kept["items"], depth + 1)
    return dict(sorted(kept.items(), key=lambda item: item[0] != "type"))


def properties_of(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def with_definitions(schema: Schema) -> Schema:
    """Its properties, each of which can then stand alone."""
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    return {name: each | shared if isinstance(each, dict) else {} for name, each in properties_of(schema).items()}


def required_of(schema: Schema) -> list[str]:
    return [name for name in _listed(schema, "required") if isinstance(name, str)]


def choices_of(schema: Any) -> list[str]:
    """The strings that it lists as its own values."""
    return [value for value in _listed(schema, "enum") if isinstance(value, str)]


def takes_null(schema: Any) -> bool:
    """A strict schema requires every argument, and marks the optional ones so."""
    return "null" in _listed(schema, "type") or NULL in _listed(schema, "anyOf")


def enumerated(schema: Any, depth: int = 0) -> Iterator[str]:
    """The strings that it lists anywhere."""
    if isinstance(schema, dict) and depth <= MAX_DEPTH:
        yield from choices_of(schema)
        parts = [*properties_of(schema).values(), schema.get("items")]
        parts += [each for key in BRANCHES for each in _listed(schema, key)]
        parts += definitions.values() if isinstance(definitions := schema.get("$defs"), dict) else ()
        for part in parts:
            yield from enumerated(part, depth + 1)


def _listed(schema: Any, key: str) -> list[Any]:
    return found if isinstance(schema, dict) and isinstance(found := schema.get(key), list) else []


def _without_null(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    rest = {key: value for key, value in schema.items() if (key, value) != ("default", None)}
    match [each for each in _listed(schema, "anyOf") if each != NULL]:
        case [dict(only)]:
            del rest["anyOf"]
            return only | rest
    return rest
