"""The site of docs/browser.md, word for word but for the server's port, and the agent that its page calls."""

import contextlib
import os
import re
from types import SimpleNamespace
from unittest import mock

from tests.agent.test_tools import with_chat
from tests.support.chat_server import call, running_app
from tests.support.cli import ROOT
from tests.support.scripted import ScriptedModel
from tests.support.server import free_port, serving

GREETING = "Elm Street Dental."
RULES = {
    "teal": [call("paint", colour="teal")],
    "plaid": [call("paint", colour="plaid")],
    "crash": [call("crash")],
    "long": ["word " * 200],
}


def example(language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/browser.md").read_text("utf-8"), re.DOTALL)
    return block


@contextlib.contextmanager
def website(folder):
    """Browsers take `app.localhost` for this machine. To the server it is another site, which must be allowed."""
    events, names = [], {}

    async def agent(incoming):
        async with incoming.answer(greeting=GREETING, client_tools=True) as session:
            async for event in session:
                events.append(event)

    engine, port = with_chat(RULES, ScriptedModel(modes=("turn",), frames_per_word=1), agent=agent), free_port()
    engine.backends.transcriber.words = mock.AsyncMock(return_value="Is Friday free?")
    url = f"http://app.localhost:{port}"
    with serving(engine, api_keys=("key",), allowed_origins=(url,)) as server:
        page, code = (
            example(each).replace("localhost:8998", f"127.0.0.1:{server.port}") for each in ("html", "python")
        )
        (folder / "index.html").write_text(page)
        exec(code, names)
        with (
            contextlib.chdir(folder),
            mock.patch.dict(os.environ, DUPLEX_API_KEY="key"),
            running_app(names["app"], port),
        ):
            yield SimpleNamespace(url=url, server=server, events=events)


def tour(site):
    """A JavaScript expression, whose promise gives what `check_tour` takes."""
    return f"""(async () => {{
        const {{ Call, ToolError }} = await import("{site.server.http}/v1/js/duplex.js");
        {example("js")}
        {(ROOT / "tests/browser/tour.js").read_text("utf-8")}
        return tour("{site.server.http}");
    }})()"""


def check_tour(site, seen):
    failed = "It failed. It may still have taken effect."
    assert seen["tools"] == [
        ["paint", "Painted.", None],
        ["paint", None, "That is not a colour."],
        ["crash", None, failed],
    ]
    answers = [GREETING, "Result Painted.", "Result Error: That is not a colour.", f"Result Error: {failed}"]
    assert [each.removeprefix("One moment.").strip() for each in seen["answers"]] == answers
    assert {"connecting", "listening", "thinking", "agent", "resuming", "ended"} <= set(seen["states"])
    assert 3 < seen["wordsHeard"] < 150 and "teal" in seen["background"] and seen["secrets"] == 2
    assert (seen["by"], seen["refusal"], seen["delivered"]) == ("user", "unauthorized", [True, False])
    assert [event.digit for event in site.events if event.type == "dtmf"] == ["7"]
