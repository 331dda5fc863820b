"""Tool calls that a model wrote into its answer, where the server should have parsed them. No I/O."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

# Qwen and Granite, Llama, Mistral and gpt-oss. No answer in words has these.
MARKERS = (
    "<tool_call",
    "<|tool_call",
    "<function=",
    "<function_call",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "to=functions.",
)
MARKER = re.compile("|".join(map(re.escape, MARKERS)))
# A code fence, and a list's bracket. Its bounds keep a model that repeats itself from making the search slow.
LEAD = r"(?:`{1,3}(?:\w{0,12}\n|json)?\s{0,16})?(?:\[\s{0,16})?"
BOUNDARY = re.compile(r"[`\[<{]|(?<![\w-])\w")
MAX_CLOSERS = 32  # brackets that are tried as the end of a call in Python's form


class WrittenCalls:
    """Passes an answer's words on until a call seems to begin, and keeps the rest.

    What follows a call is never spoken: the model wrote it without having the result.
    """

    def __init__(self, names: Collection[str]) -> None:
        """With no tools' `names`, JSON and code are plain text, and only a marker begins a call."""
        self._names, self._text, self._passed, self._keeping = names, "", 0, False
        self._starts = (*MARKERS, "functions.", *names) if names else MARKERS
        known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        name = rf"(?<![\w-])(?:functions\.[\w.-]+|{known})"
        opener = rf"""{LEAD}(?:\{{\s*"|{name}\(\s*(?:[{{)"']|\w+\s*=))"""
        unfinished = rf"`{{1,3}}\w{{0,12}}|{LEAD}(?:\{{\s*|{name}(?:\(\s*\w*\s*)?|(?P<word>[\w.-]*))"
        self._opener = re.compile(f"{MARKER.pattern}|{opener}") if names else MARKER
        self._begun = re.compile(unfinished if names else "(?!)")
        self._call = re.compile(rf"(?:<function=|functions\.|\[TOOL_CALLS\] ?)([\w.-]+)|(?<![\w-])({known})(?=\()|\{{")

    def feed(self, text: str) -> str:
        """The text that is now known to be for the listener."""
        self._text += text
        if self._keeping:
            return ""
        start = self._passed
        if opener := self._opener.search(self._text, start):
            self._keeping, self._passed = True, opener.start()
        else:
            places = (each.start() for each in BOUNDARY.finditer(self._text, start))
            self._passed = next((at for at in places if self._may_open(self._text[at:])), len(self._text))
        return self._text[start : self._passed]

    def _may_open(self, tail: str) -> bool:
        begun = self._begun.fullmatch(tail)
        tails = (tail, begun["word"] or "") if begun else (tail,)
        return any(start.startswith(each) for start in self._starts for each in tails)

    def finish(self) -> tuple[str, list[tuple[str, str]]]:
        """What was kept and proved to be plain text, and each call's name and arguments.

        Arguments that cannot be read are given as they are, so that the model is told. A name that cannot be is "".
        """
        kept = self._text[self._passed :]
        is_marked = bool(MARKER.search(kept))
        calls = list(self._calls_in(kept, is_marked)) if self._keeping else []
        return ("", calls or [("", kept)]) if calls or is_marked else (kept, [])

    def _calls_in(self, text: str, is_marked: bool) -> Iterator[tuple[str, str]]:
        while found := self._call.search(text):
            name = found[1] or found[2]
            text = text[found.end() if name else found.start() :]
            value, length = _object_at(text) or _keywords_at(text) or (None, 0)
            if value is None:
                named = re.search(r'"name"\s*:\s*"([^"]+)"', text)
                if name or (named and (is_marked or named[1] in self._names)):
                    yield name or (named[1] if named else ""), text or "{"
                    return
            elif name:
                yield name, json.dumps(value)
            elif call := self._described_by(value, is_marked):
                yield call
            text = text[length or 1 :]

    def _described_by(self, value: dict[str, Any], is_marked: bool) -> tuple[str, str] | None:
        call = value["function"] if isinstance(value.get("function"), dict) else value
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if not isinstance(name, str) or not (is_marked or name in self._names or arguments is not None):
            return None
        if arguments is None:  # anything else in it may be its arguments, under a name that we do not know
            arguments = {} if call.keys() <= {"name", "type", "id", "arguments", "parameters"} else "{"
        return name, arguments if isinstance(arguments, str) else json.dumps(arguments)


def _object_at(text: str) -> tuple[dict[str, Any], int] | None:
    """The JSON object that the text begins with, and where it ends."""
    with contextlib.suppress(ValueError, RecursionError):
        if lead := re.match(r"(?:[>(\s]|\[ARGS\]|<\|\w+\|>|json)*(?=\{)", text):
            return json.JSONDecoder().raw_decode(text, lead.end())
    return None


def _keywords_at(text: str) -> tuple[dict[str, Any], int] | None:
    """Likewise for `(day="Friday")`. It is parsed, and never evaluated."""
    for closer in itertools.islice(re.finditer(r"\)", text), MAX_CLOSERS if text.startswith("(") else 0):
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            call = ast.parse(f"f{text[: closer.end()]}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args and all(each.arg for each in call.keywords):
                values = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
                return json.loads(json.dumps(values)), closer.end()
    return None
