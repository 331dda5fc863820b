"""Has a small model write a tool call, an argument at a time.

Left alone, it calls a tool in answer to "hello", fills in what nobody said, and forgets what they did say. So each
value is held to its schema and then checked against the conversation. One with no grounds is left out, or if the tool
requires it, the call is given up and the model answers in words.
"""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from duplex.backends.llm.context import Context, Steps
from duplex.backends.llm.grammar import Grammars, Written, one_of
from duplex.backends.llm.mentions import draws_on, is_quoted, mentioned, words_of
from duplex.backends.llm.prompts import Prompt
from duplex.backends.llm.schemas import (
    BRANCHES,
    Schema,
    choices_of,
    properties_of,
    required_of,
    takes_null,
    with_definitions,
)

MAX_DECOY_CHANCE = 0.1  # a real request gives it next to none
# "What do savings pay?" names an account, but asks for no balance.
MAX_DECOY_CHANCE_OF_FAQ = 0.0001
MIN_BARE_CHANCE = 0.9  # of the name of a tool with no arguments, which has nothing else to be checked by
LIKELY = 0.5  # below this probability, a value that nobody said is not worth a second look
SURE = 0.97  # a higher probability than this is no better evidence
# What a value that nobody said needs: its log odds, plus what the conversation added to them. Neither will do alone,
# since the model is sure that any pizza is large, and any talk of an order makes its number likelier to be 12345.
MIN_EVIDENCE = 7.5
MIN_EVIDENCE_OF_ANSWER = 4.0  # for a value that the agent has just asked for, or a boolean, since nobody says "true"
DECLINES = r'"null" | /"(no|none|no [a-z ]{1,30})?"/'  # how a model says that it has no value to give
CLOSING = "}}\n"


class NoCall(NamedTuple):
    missing: str | None = None  # the required argument that nobody gave. None if no tool fits


class Value(NamedTuple):
    value: Any  # None if the model declined to give one
    more: bool  # it would go on to another argument
    written: Written


@dataclass
class CallWriter:
    grammars: Grammars
    context: Context
    prompt: Prompt
    before: list[int]  # all the tokens, up to and with the call's opening tag
    blank: list[int]  # the same, for a conversation in which nothing has been asked
    optional: bool  # the model may answer in words instead
    first: bool  # of this answer's calls
    may_be_faq: bool  # the user's question is closer to a passage than to any tool

    def write(self) -> Steps[str | NoCall]:
        """The text between the call's tags."""
        if (name := (yield from self._name())) is None:
            return NoCall()
        schema, start = self.prompt.tools[name], f'\n{{"name": {_json(name)}, "arguments":'
        if not properties_of(schema) or any(schema.get(key) for key in (*BRANCHES, "additionalProperties")):
            rule = self.grammars.json(schema | {"type": "object"}, otherwise={"type": "object"})
            return start + (yield from self._write(start, f'" " {rule} "}}\\n"')).text
        arguments = yield from self._arguments(start, schema)
        return arguments if isinstance(arguments, NoCall) else f"{start} {_json(arguments)}}}\n"

    def _name(self) -> Steps[str | None]:
        start = '\n{"name": "'
        if decoy := self.prompt.decoy:
            logits = yield from self.context.read(self.before + self.grammars.encode(start))
            most = MAX_DECOY_CHANCE_OF_FAQ if self.may_be_faq else MAX_DECOY_CHANCE
            if logits.softmax(-1)[self.grammars.encode(decoy)[0]] > most:
                return None
        written = yield from self._write(start, one_of(f'{name}",' for name in self.prompt.tools))
        name = written.text.removesuffix('",')
        is_bare = self.optional and not properties_of(self.prompt.tools[name])
        return None if is_bare and self._weakest(written)[1] < MIN_BARE_CHANCE else name

    def _arguments(self, start: str, schema: Schema) -> Steps[dict[str, Any] | NoCall]:
        """Those that are required or were mentioned come first. Then any more that the model wants."""
        left, required = with_definitions(schema), required_of(schema)
        choices = {choice for each in left.values() for choice in choices_of(each)}
        heard = mentioned(choices, self.prompt.latest)
        known = heard | mentioned(choices, self.prompt.said)
        said = {name: [choice for choice in choices_of(each) if choice in heard] for name, each in left.items()}
        # With two values for one argument, the user corrected one, or wants two calls. Only the model can tell.
        is_plain = self.first and all(len(values) < 2 for values in said.values())
        arguments, more = dict[str, Any](), True
        while left:
            unused = [name for name in left if is_plain and said[name] and said[name][0] not in arguments.values()]
            owed = [name for name in left if name in required or name in unused]
            so_far = f"{start} {_json(arguments)[:-1]}," if arguments else start
            keys = {f"{' ' if arguments else ' {'}{_json(name)}:": name for name in owed or left}
            nothing = [] if arguments or owed else [" {}}\n"]
            if (
                not (owed or more)
                or (key := (yield from self._write(so_far, one_of([*keys, *nothing]))).text) in nothing
            ):
                break
            name = keys[key]
            own = left.pop(name)
            needed = name in required and not takes_null(own)
            insists = needed and not self.optional
            # A choice that another argument has taken is no grounds: "from savings" is not also "to savings".
            taken = {value for value in arguments.values() if isinstance(value, str)}
            found = yield from self._value(so_far + key, own, [c for c in said[name] if c not in taken], insists)
            grounds = known - taken if choices_of(own) else None
            if insists or (yield from self._has_grounds(so_far + key, name, found, grounds)):
                arguments[name] = found.value
            elif needed:
                return NoCall(missing=name)
            elif name in required:
                arguments[name] = None
            more = found.more
        return arguments

    def _value(self, so_far: str, schema: Any, said: list[str], insists: bool) -> Steps[Value]:
        """A choice that was said wins over another, unless the model is sure of one that sounds nothing like it."""
        found = yield from self._propose(so_far, schema, insists)
        if not said or found.value is None or found.value in said:
            return found
        is_distinct = set(words_of(str(found.value))).isdisjoint(words_of(" ".join(said)))
        if is_distinct and self._weakest(found.written)[1] >= SURE:
            return found
        return (yield from self._propose(so_far, {"enum": said}, insists))

    def _propose(self, so_far: str, schema: Any, insists: bool) -> Steps[Value]:
        rule, choices = self.grammars.json(schema, otherwise={}), choices_of(schema)
        declines = "" if insists else f" | {DECLINES}" if choices else ' | "null"'
        written = yield from self._write(so_far, f'" " ({rule}{declines}) {one_of([",", CLOSING])}')
        more = written.text.endswith(",")
        value = json.loads(written.text.removesuffix("," if more else CLOSING))
        declined = not insists and (value not in schema["enum"] if choices else value == "")
        return Value(None if declined else value, more, written)

    def _has_grounds(self, so_far: str, name: str, found: Value, known: set[str] | None) -> Steps[bool]:
        """It was said, or it follows from what was said, as "large" does from "big".

        `known` has the choices that were said, or is None for an argument that lists none.
        """
        if found.value is None:
            return False
        was_said = draws_on(_json(found.value), self.prompt.said) if known is None else found.value in known
        at, chance = self._weakest(found.written)
        was_given = known is None and chance >= LIKELY and is_quoted(str(found.value), self.prompt.instructions)
        if was_said or was_given:
            return True
        if chance < LIKELY:
            return False
        tokens = self.blank + self.grammars.encode(so_far) + found.written.tokens[:at]
        logits = yield from self.context.fork(tokens).read(tokens)
        gain = _log_odds(chance) - _log_odds(float(logits.softmax(-1)[found.written.tokens[at]]))
        is_answer = isinstance(found.value, bool) or draws_on(name, self.prompt.asked)
        return _log_odds(min(chance, SURE)) + gain >= (MIN_EVIDENCE_OF_ANSWER if is_answer else MIN_EVIDENCE)

    def _weakest(self, written: Written) -> tuple[int, float]:
        """The place and probability of a value's least likely token. What ends it says nothing about the value."""
        own = [at for at in written.chances if {",", "}"}.isdisjoint(self.grammars.decode([written.tokens[at]]))]
        return min(((at, written.chances[at]) for at in own), key=lambda each: each[1], default=(0, 1.0))

    def _write(self, so_far: str, rule: str) -> Steps[Written]:
        return self.grammars.write(self.context, self.before + self.grammars.encode(so_far), rule)


def _log_odds(chance: float) -> float:
    return math.log((chance + 1e-9) / (1 - chance + 1e-9))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
