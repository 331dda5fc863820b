"""Messages and histories for the tests of chat models."""

from duplex.backends.llm.base import ChatRequest

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
        "required": ["city"],
    },
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def calling(*ids, arguments='{"city": "Paris"}'):
    calls = [{"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id, text="Sunny."):
    return {"role": "tool", "tool_call_id": id, "content": text}


A, B = "aaaaaaaa1", "bbbbbbbb2"
AWKWARD_HISTORIES = {
    "a greeting": [system("Be brief."), assistant("Hello, Elm Street."), user("Hi.")],
    "a late system message": [user("Hi."), assistant("Hello."), system("Be formal."), user("Who are you?")],
    "speech after a result": [user("Weather?"), calling(A), result(A), user("Are you there?")],
    "speech during a call": [user("Weather?"), calling(A, B), assistant("Wait."), user("Well?"), result(B), result(A)],
    "words before a call": [user("Weather?"), assistant("I will look."), calling(A), result(A)],
    "broken arguments": [user("Weather?"), calling(A, arguments='{"city": '), result(A, "That was not JSON.")],
    "a forgotten call": [result(A), assistant("It is sunny.")],
}


async def everything(chat, messages, **request):
    return [piece async for piece in chat.stream(ChatRequest(messages, **request))]


async def spoken(chat, messages, **request):
    return "".join(piece for piece in await everything(chat, messages, **request) if isinstance(piece, str))
