"""/v1/live/sessions: work that the model hands to the client."""

import pytest

from tests.agent.test_answering import ONE, TWO, ToneTranscriber, contents
from tests.server.test_live import nothing_is_left
from tests.support.audio import silence
from tests.support.chat_server import call, results
from tests.support.chats import WEATHER
from tests.support.conversation import loaded
from tests.support.live import calling, cascade, speech_model
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

both_modes = pytest.mark.parametrize("make", [cascade, speech_model])


def responses(**settings):
    return {"type": "responses", "responses": {"model": "gpt", **settings}}


async def give(client, item, output):
    await client.sdk.response.item.create(
        item={"type": "function_call_output", "call_id": item["call_id"], "output": output}
    )


@both_modes
async def test_a_chat_model_delegates_after_the_transcript_and_words_the_answer(make):
    with serving(engine := make({"one": [call("delegate")]})) as server:
        async with calling(server) as client:
            await client.say(ONE)
            delegation = (await client.until("delegation.created")).delegation
            assert (delegation.target, client.transcript("input")) == ("client", "one")
            await client.sdk.session.thinking.append(content="Looking.", delegation_id=delegation.id)
            await client.until("thinking.appended")
            await client.sdk.session.commentary.append(content="sunny", delegation_id=delegation.id)
            await client.until_said("Result sunny")
            await client.sdk.session.commentary.append(content="And warm.", delegation_id=delegation.id)
            await client.append(silence(1))
            await client.until_said("And warm.")
    assert engine.chat.requests[-1].messages[-1]["content"] == "sunny"
    assert len(client.of_type("delegation.created")) == 1


async def test_a_result_does_not_overtake_the_thinking_that_was_sent_before_it(monkeypatch):
    with serving(engine := cascade({"one": [call("delegate")]})) as server:
        async with calling(server) as client:
            await client.say(ONE)
            delegation = (await client.until("delegation.created")).delegation
            with monkeypatch.context() as busy:
                busy.setattr(server.runtime.worker, "run_pass", lambda: False)
                await client.sdk.session.thinking.append(content="Looking.", delegation_id=delegation.id)
                await client.sdk.session.commentary.append(content="sunny", delegation_id=delegation.id)
                await eventually(lambda: results(engine.chat.requests[-1]))
    assert contents(engine.chat.requests[-1].messages)[-4:] == ["one", "Looking.", "", "sunny"]


async def test_the_conversation_goes_on_while_the_application_works():
    engine = cascade({"one": [call("delegate")], "two": ["Still here."]})
    with serving(engine) as server:
        async with calling(server) as client:
            await client.say(ONE)
            delegation = (await client.until("delegation.created")).delegation
            await client.say(TWO)
            await client.until_said("Still here.")
            await client.sdk.session.commentary.append(content="It is sunny.", delegation_id=delegation.id)
            await client.append(silence(1))
            await client.until_said("It is sunny.")
    assert "still working" in results(engine.chat.requests[-1])[0]


async def test_a_speech_model_alone_delegates_by_saying_that_it_will_check():
    model, replies = ScriptedModel(frames_per_word=1), iter(["Hello.", "Let me check, I will check."])
    model.next_reply = lambda stream: next(replies)
    with serving(loaded(model, ToneTranscriber, transcriber="tones")) as server:
        async with calling(server) as client:
            await client.say(ONE)
            await client.until_said("Hello.")
            await client.append(silence(1))
            await client.say(TWO)
            delegation = (await client.until("delegation.created")).delegation
            assert client.transcript("input") == "one two"
            await client.sdk.session.commentary.append(content="I'll look it up. Sunny.", delegation_id=delegation.id)
            await client.append(silence(1.5))
            await client.until_said("Sunny.")
    assert len(client.of_type("delegation.created")) == 1


@both_modes
async def test_function_calls_come_as_a_response_and_continue_when_all_are_answered(make):
    engine = make({"one": [call("weather", city="Paris"), call("weather", city="Rome")]})
    tools = [{"type": "function", **WEATHER}]
    with serving(engine) as server:
        async with calling(server, delegation=responses(tools=tools, instructions="Use Celsius.")) as client:
            await client.say(ONE)
            delegation = (await client.until("delegation.created")).delegation
            await client.until("response.completed")
            inner = [each.event for each in client.of_type("response.event")]
            paris, rome = (each["item"] for each in inner if each["type"] == "response.output_item.done")
            assert (inner[0]["response"]["id"], delegation.target) == (delegation.response_id, "responses")
            assert (rome["name"], rome["arguments"], rome["status"]) == ("weather", '{"city": "Rome"}', "completed")
            await give(client, paris, "wet")
            assert rome["call_id"] in (await client.refusal(type="response.create")).message
            again = {"type": "function_call_output", "call_id": paris["call_id"], "output": "dry"}
            assert (await client.refusal(type="response.item.create", item=again)).code == "invalid_tool_call_id"
            await give(client, rome, "sunny")
            await client.sdk.response.create()
            await client.until_said("Result sunny")
            await client.append(silence(1))
            while (
                len(done := [e.event for e in client.of_type("response.event") if "completed" in e.event["type"]]) < 2
            ):
                await client.next()
    last = engine.chat.requests[-1]
    assert results(last) == ["wet", "sunny"] and contents(last.messages)[1] == "Use Celsius."
    assert {each.delegation_id for each in client.of_type("response.event")} == {delegation.id}
    if make is cascade:
        assert done[1]["response"]["usage"]["total_tokens"] == 2 * (11 + 7)


async def test_long_instructions_history_and_outputs_get_no_error():
    prompt, page = "Be kind. " * 10_000, [{"type": "input_text", "text": f"{'More. ' * 100_000}The end."}]
    delegation = responses(tools=[{"type": "function", **WEATHER}], instructions=prompt)
    session = {"instructions": prompt, "delegation": delegation, "input": [{"role": "user", "content": page}]}
    with serving(engine := cascade({"one": [call("weather", city="Oslo")]})) as server:
        async with calling(server, **session) as client:
            await client.say(ONE)
            await give(client, (await client.until("response.output_item.done")).event["item"], page)
            await client.sdk.response.create()
            await client.until_said("Result")
    last = engine.chat.requests[-1]
    assert contents(last.messages)[:2] == [prompt.strip(), prompt] and results(last)[0].startswith("More. ")


async def test_an_update_changes_only_what_it_names_and_a_typed_item_is_answered():
    with serving(engine := cascade({"hello": ["Hi."]})) as server:
        async with calling(server, delegation=responses(max_output_tokens=50)) as client:
            unknown = {"type": "responses", "responses": {"tool_choice": {"type": "function", "name": "weather"}}}
            assert (
                "tool_choice" in (await client.refusal(type="session.update", session={"delegation": unknown})).message
            )
            changes = {"type": "responses", "responses": {"tools": [{"type": "function", **WEATHER}]}}
            await client.sdk.session.update(session={"delegation": changes})
            assert (await client.until("updated")).session.delegation.responses.tools[0].name == "weather"
            await client.sdk.response.item.create(item={"role": "user", "content": "Hello."})
            await client.sdk.response.create()
            await client.until_said("Hi.")
    (request,) = engine.chat.requests
    assert (request.tools, request.tool_choice, request.max_tokens) == ([WEATHER], "auto", 50)


async def test_an_output_that_comes_too_late_is_refused(monkeypatch):
    monkeypatch.setattr("duplex_server.protocols.live.delegation.FUNCTION_TIMEOUT_S", 0.01)
    monkeypatch.setattr("duplex.agent.toolbox.REMOTE_GRACE_S", 0)
    with serving(cascade({"one": [call("weather", city="Rome")]})) as server:
        async with calling(server, delegation=responses(tools=[{"type": "function", **WEATHER}])) as client:
            await client.say(ONE)
            item = (await client.until("response.output_item.done")).event["item"]
            await client.until_said("Result Error:")
            await give(client, item, "sunny")
            assert (await client.until("error")).error.code == "invalid_tool_call_id"


@pytest.mark.parametrize("closes", [True, False])
async def test_a_call_that_ends_during_a_delegation_leaves_nothing(closes, monkeypatch):
    monkeypatch.setattr("duplex_server.protocols.live.protocol.CLOSE_S", 600)
    monkeypatch.setattr("duplex.agent.toolbox.REMOTE_GRACE_S", 600)
    with serving(cascade({"one": [call("delegate")]})) as server:
        async with calling(server) as client:
            await client.say(ONE)
            await client.until("delegation.created")
            if closes:
                await client.sdk.session.close()
                await client.until("closed")
        await nothing_is_left(server)
