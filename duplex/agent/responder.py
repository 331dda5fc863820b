"""Writes one call's replies: asks the chat model, runs the tools that it calls, and asks again."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from duplex.agent.draft import Draft
from duplex.agent.history import DEFAULT_PROMPT, History
from duplex.agent.toolbox import Toolbox
from duplex.backends.llm.base import Chat, ChatRequest, Message
from duplex.commands import AnswerText, SayAtPause
from duplex.events import ErrorEvent, ReplyWanted, ResponseDone, ResponseText, ToolCall
from duplex.runtime.mailbox import Channel
from duplex.tools import Tool

MAX_ROUNDS = 8  # of tool calls in one reply; then the model must answer in words
MAX_CALLS = 16  # in one round
FILLER, FILLER_AFTER_S = "One moment.", 1.0
BACKGROUND_PROMPT = (
    "Another assistant is holding this conversation aloud. Call a tool when the user needs one, and then give the "
    "result in one short sentence, which will be spoken. Never call a tool again for something that it has done."
)

log = logging.getLogger("duplex")


@dataclasses.dataclass(frozen=True)
class ResponseSettings:
    """What a protocol may set about replies, beyond the session's options."""

    client_tools: tuple[Tool, ...] = ()  # a call to one ends the reply, and the client asks for the next
    tool_choice: str | dict[str, str] = "auto"
    max_tokens: int | None = None
    spoken: bool = True
    briefing: str = ""  # after the prompt, for the chat model alone
    instructions: str = ""  # after the history
    history: History | None = None  # in place of the call's


@dataclasses.dataclass(frozen=True)
class Shared:
    """What every call's responder takes from its engine."""

    tools: Sequence[Tool] = ()  # from MCP servers
    running_tools: set[asyncio.Task[None]] = dataclasses.field(default_factory=set)
    anticipate: Callable[..., Callable[[], None] | None] = lambda *arguments: None


class Responder:
    def __init__(
        self, chat: Chat, channel: Channel, history: History, shared: Shared, tasks: asyncio.TaskGroup
    ) -> None:
        self.steering = ResponseSettings()
        self.next_steering: ResponseSettings | None = None  # for the next reply that the client asks for
        self.temperature: float | None = None  # only if the app set one: a chat server has its own default
        self._user_speaking = False
        self.toolbox = Toolbox(history, channel, shared.running_tools, self._tool_finished)
        self._chat, self._channel, self._history, self._shared, self._tasks = chat, channel, history, shared, tasks
        self._draft: Draft | None = None
        self._discard_speech: Callable[[], None] | None = None
        self._reply: asyncio.Task[None] | None = None
        self._detached = False  # that reply does not hold the floor, so losing the floor does not cancel it
        self._untold = False  # a tool has a result that the user has not been given
        self._before_tools: list[str] = []  # fillers and preambles in the agent's turn
        self._turn_id: int | None = None  # the agent's, while it lasts
        self._closed = False

    # What the agent tells it

    def speculate(self, prompt: str | None, words: str) -> None:
        """The user's turn may be over."""
        if not self.toolbox.running and not self.replying:
            draft = self._draft_for(self._history.messages(prompt, words), self.steering)
            if self.steering.spoken:
                self._tasks.create_task(self._anticipate(draft))

    def answer(self, wanted: ReplyWanted) -> None:
        steering = (self.next_steering if wanted.requested else None) or self.steering
        self.next_steering, self._before_tools = None, []
        if not wanted.requested and not self._history.awaits_answer:  # the turn was only noise
            self._channel.inbox.put(AnswerText(wanted.reply, "", final=True))
        elif steering.spoken:
            self._begin(self._speak(wanted, steering), detached=False)
        else:
            self._channel.inbox.put(AnswerText(wanted.reply, "", final=True, withdrawn=True))
            self._begin(self._write(wanted.prompt, steering), detached=True)

    def user_began(self) -> None:
        """A reply that does not hold the floor is now out of date too."""
        self._user_speaking = True
        if self._detached:
            self.cancel()

    def user_finished(self, words: str) -> None:
        """In `duplex` mode the speech model is answering by itself, and a tool may have something to add."""
        self._user_speaking = False
        if self._channel.options.mode == "duplex" and self._tools and (words or self._untold):
            self._begin(self._add_aside(), detached=True)

    def cancel(self, detached_too: bool = True) -> None:
        """Tools that have started go on."""
        if self._detached and self.replying and not detached_too:
            return
        if self._reply:
            self._reply.cancel()
        self._reply = None
        self._drop_draft()

    async def finish(self) -> None:
        """The conversation is over, and the client is still there to be told of its tools."""
        self._closed = True
        self.cancel()
        if self.toolbox.running:
            await asyncio.wait(self.toolbox.running)

    def close(self) -> None:
        self._closed = True
        self.cancel()
        self.toolbox.client_left()

    @property
    def replying(self) -> bool:
        return self._reply is not None and not self._reply.done()

    def turn_began(self, turn_id: int) -> None:
        self._turn_id = turn_id

    def own_words(self, turn_id: int, heard: str) -> str:
        """A turn's transcript without its fillers, which a model would copy, and what its tool calls already hold."""
        if turn_id == self._turn_id:
            self._turn_id = None
        for said in self._before_tools:
            heard = "" if said.startswith(heard.strip()) else heard.replace(said, "", 1)
        return heard.strip()

    # Three ways to deliver a reply

    def _begin(self, reply: Coroutine[Any, Any, None], detached: bool) -> None:
        if self._reply:
            self._reply.cancel()
        self._reply, self._detached = self._tasks.create_task(reply), detached

    async def _speak(self, wanted: ReplyWanted, steering: ResponseSettings) -> None:
        def say(text: str) -> None:
            if text.strip():
                self._channel.stopwatch.lap("chat", last=True)
            self._channel.inbox.put(AnswerText(wanted.reply, text))

        answered = await self._converse(wanted.prompt, steering, say, fill=True)
        self._channel.outbox.put(answered)
        self._channel.inbox.put(AnswerText(wanted.reply, "", final=True, withdrawn=bool(answered.calls)))

    async def _write(self, prompt: str | None, steering: ResponseSettings) -> None:
        answered = await self._converse(prompt, steering, lambda text: self._channel.outbox.put(ResponseText(text)))
        self._channel.outbox.put(dataclasses.replace(answered, spoken=False))

    async def _add_aside(self) -> None:
        """Only what follows a tool's result is spoken. The rest, the speech model has covered by itself."""
        prompt, pieces = self._channel.options.prompt, list[str]()
        prompt = f"{DEFAULT_PROMPT if prompt is None else prompt}\n\n{BACKGROUND_PROMPT}"
        await self._converse(prompt, self.steering, deliver=None, on_result_told=pieces.append)
        if pieces:
            self._channel.inbox.put(SayAtPause(pieces[0]))

    def _tool_finished(self) -> None:
        """If its reply was cancelled and no other is coming, the result is told at the next pause."""
        self._untold = True
        if not (self.toolbox.running or self.replying or self._user_speaking or self._closed):
            self._begin(self._add_aside(), detached=True)

    # The loop

    async def _converse(
        self,
        prompt: str | None,
        steering: ResponseSettings,
        deliver: Callable[[str], None] | None,
        fill: bool = False,
        on_result_told: Callable[[str], None] = lambda text: None,
    ) -> ResponseDone:
        """`deliver` takes the words as they come. With `fill`, it is also given one filler while tools run."""
        history, tokens, spoken = steering.history or self._history, (0, 0, 0), False
        for rounds_left in range(MAX_ROUNDS, -1, -1):
            if self.toolbox.running and await self._await_tools(deliver if fill else None):
                fill, spoken = False, True
            messages = history.messages(prompt)
            if not deliver and messages[-1]["role"] == "assistant":
                messages.pop()  # it was said meanwhile, and the chat model would take it for its own answer
            draft = self._draft_for(messages, steering)
            self._discard_speech = None  # the stream takes it over
            async for piece in draft.pieces():
                if deliver:
                    deliver(piece)
            self._draft, finish = None, draft.finish
            tokens = tokens[0] + finish.input_tokens, tokens[1] + finish.output_tokens, tokens[2] + finish.cached_tokens
            spoken |= bool(draft.text.strip())
            calls = draft.calls[:MAX_CALLS] if rounds_left and not draft.error else []
            preamble = draft.text.strip() if deliver else ""  # the history keeps only what the user was given
            for_client = self._start_tools(calls, preamble, steering)
            if for_client or not calls:
                break
            if deliver and preamble:  # it covers the wait, as a filler would
                deliver(" ")
                fill = False
            steering = dataclasses.replace(steering, tool_choice="auto" if rounds_left > 1 else "none")
            history = self._history
        if draft.error:
            log.warning("Session %s: %s", self._channel.id, draft.error)
            self._channel.outbox.put(ErrorEvent(code="answer_failed", message=draft.error))
        elif self._untold:
            self._untold = False
            on_result_told(draft.text)
        return ResponseDone(spoken, for_client, finish.truncated, tokens, draft.error)

    @property
    def _tools(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in (*self._shared.tools, *self._channel.options.tools)}

    def _start_tools(self, calls: list[ToolCall], preamble: str, steering: ResponseSettings) -> tuple[ToolCall, ...]:
        """Returns those that are the client's to run. Ids are our own, since some servers repeat theirs."""
        tools, for_client = self._tools, []
        for call in (dataclasses.replace(call, id=f"c{secrets.token_hex(4)}") for call in calls):
            if call.name not in tools and any(call.name == tool.name for tool in steering.client_tools):
                for_client.append(call)
                continue
            self._channel.stopwatch.lap("chat")
            self.toolbox.start(tools.get(call.name), call, preamble)
            self._before_tools += [preamble] if preamble else []
            preamble = ""
            if self._turn_id is not None:  # what is said from here on follows the result
                self._history.add(self._turn_id, "assistant")
        return tuple(for_client)

    async def _await_tools(self, say: Callable[[str], None] | None) -> bool:
        """Returns whether a filler was said: a tool's own at once, or else the stock one if the wait grows long."""
        running = self.toolbox.running.copy()
        filler = next((tool.filler for tool in running.values() if tool and tool.filler is not None), None)
        if say and filler is None and self._channel.options.realtime:
            _, slow = await asyncio.wait(running, timeout=FILLER_AFTER_S)
            self._channel.stopwatch.lap("tools")
            filler = FILLER if slow and self._channel.speech_options.language in (None, "auto", "en") else None
        if say and filler:
            self._before_tools.append(filler)
            say(f"{filler}\n")
        await asyncio.wait(running)  # cancelling this wait leaves them running
        self._channel.stopwatch.lap("tools")
        return bool(say and filler)

    # Drafts

    def _draft_for(self, messages: list[Message], steering: ResponseSettings) -> Draft:
        """The speculative one, if it asked the same."""
        options = self._channel.options
        if steering.briefing:
            prompts = 1 if messages and messages[0]["role"] == "system" else 0
            messages.insert(prompts, {"role": "system", "content": steering.briefing})
        messages += [{"role": "system", "content": steering.instructions}] if steering.instructions else []
        specs = [tool.spec for tool in ({tool.name: tool for tool in steering.client_tools} | self._tools).values()]
        temperature = 0 if options.greedy else self.temperature
        request = ChatRequest(
            messages, specs, steering.tool_choice, steering.max_tokens, options.seed, temperature, self._channel.id
        )
        if not self._draft or self._draft.request != request or self._draft.error:
            self._drop_draft()
            self._draft = Draft(self._chat, request, self._tasks)
        return self._draft

    async def _anticipate(self, draft: Draft) -> None:
        """Have the voice make the first clause while the turn is still ending."""
        channel = self._channel
        async for _ in draft.pieces():
            if draft is not self._draft or self.replying or self._discard_speech:
                return
            self._discard_speech = self._shared.anticipate(
                channel.persona, channel.speech_options, draft.text, draft.done
            )

    def _drop_draft(self) -> None:
        if self._draft:
            self._draft.cancel()
        if self._discard_speech:
            self._discard_speech()
        self._draft = self._discard_speech = None
