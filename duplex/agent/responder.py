"""Writes one call's replies: asks the chat model, runs the tools that it calls, and asks again."""

import asyncio
import dataclasses
import json
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from duplex.agent.asides import Asides
from duplex.agent.call import AgentsCall
from duplex.agent.draft import Draft
from duplex.agent.history import History, new_call_id
from duplex.agent.lookup import Lookup
from duplex.agent.toolbox import EngineTools, Toolbox
from duplex.agent.user_turn import Listener
from duplex.backends.llm.base import DEFAULT_PROMPT, Chat, ChatRequest, Message
from duplex.commands import AnswerText, Anticipate, Lap, PrivateWords, RespondAtPause, ResponseSettings, Say, SayAtPause
from duplex.events import ErrorEvent, ReplyWanted, ResponseDone, ResponseText, ToolCall, TranscriptEvent
from duplex.options import SessionOptions
from duplex.tools import Tool, parse_arguments

MAX_ROUNDS = 8  # of tool calls in one reply; then the model must answer in words
MAX_CALLS = 16  # in one round
MAX_ANTICIPATED_CHARS = 1000  # the first clause is well within this
FILLER, FILLER_AFTER_S = "One moment.", 1.0
NO_WORDS = "No words were heard in the user's turn."
BACKGROUND_PROMPT = (
    "Another assistant is holding this conversation aloud. Call a tool when the user needs one, and then give the "
    "result in one short sentence, which will be spoken. Never call a tool again for something that it has done."
)

log = logging.getLogger("duplex")


@dataclasses.dataclass
class Rounds:
    """How far a reply has got with its tools."""

    left: int = MAX_ROUNDS
    made: dict[str, str] = dataclasses.field(default_factory=dict)  # the last round's calls: ids, by fingerprint


class Responder:
    def __init__(
        self,
        call: AgentsCall,
        chat: Chat,
        history: History,
        listener: Listener,
        shared: EngineTools,
        lookup: Lookup,
        tasks: asyncio.TaskGroup,
        temperature: float | None,
    ) -> None:
        self.settings = ResponseSettings()
        self.asides = Asides(history)
        self.toolbox = Toolbox(call, history, shared, self._tool_finished)
        self._call, self._chat, self._history, self._listener = call, chat, history, listener
        self._shared, self._tasks, self._temperature = shared, tasks, temperature
        self._lookup = lookup
        self._user_speaking = False
        self._draft: Draft | None = None
        self._anticipated = False  # the voice may have begun on a draft
        self._reply: asyncio.Task[None] | None = None
        self._detached = False  # that reply does not hold the floor, so losing the floor does not cancel it
        self._untold = False  # a tool has a result that the user has not been given
        self._say: Callable[[str], None] | None = None  # adds to the spoken reply, while that waits for tools
        self._holding: tuple[int, Rounds] | None = None  # the latest spoken reply
        self._set_aside: Rounds | None = None  # a reply that gave up the floor, and goes on once its tools are done
        self._unanswered: int | None = None  # a user's turn that other speech came straight after
        self._sure_at = 0.0  # when the user's silence will no longer be a pause
        self._latest_reply, self._is_expected = 0, False  # that was wanted, and whether `answer` is still to come
        self._closed = False

    # What the pipeline tells it

    def speculate(self, options: SessionOptions, words: str) -> None:
        """The user's turn may be over."""
        if not self.toolbox.running and not self.replying:
            draft = self._draft_for(self._history.messages(options.prompt, words), options, self.settings)
            if self.settings.spoken:
                self._tasks.create_task(self._anticipate(draft))

    def expect(self, wanted: ReplyWanted) -> None:
        """`answer` follows once the user's words are known, unless the reply loses the floor first."""
        self._latest_reply, self._is_expected = wanted.reply, True
        self._sure_at = time.monotonic() + wanted.doubt_ms / 1000

    def answer_at_pause(self, turn_id: int) -> None:
        self._unanswered = turn_id
        self._call.instruct(RespondAtPause(after=self._latest_reply))

    def answer(self, wanted: ReplyWanted, unheard: bool) -> None:
        """`unheard` says that the user's turn could not be transcribed."""
        if wanted.requested:
            self._history.move_to_end([self._unanswered])
        self._is_expected, self._unanswered = False, None
        settings, rounds, self._set_aside = wanted.settings or self.settings, self._set_aside, None
        if rounds and wanted.requested:  # the results follow what was said while the tools ran
            self._history.move_to_end(rounds.made.values())
        else:
            rounds = Rounds()
        if unheard and settings.spoken:
            self._call.instruct(AnswerText(wanted.reply, "", final=True, failed=True))
        elif not wanted.requested and not self._history.awaits_answer:
            self._call.instruct(AnswerText(wanted.reply, "", final=True, why_empty=NO_WORDS))
        elif settings.spoken:
            self._holding = wanted.reply, rounds
            self._begin(self._speak(wanted, settings, rounds), detached=False)
        else:
            self._call.instruct(AnswerText(wanted.reply, "", final=True, withdrawn=True))
            self._begin(self._write(wanted.options, settings), detached=True)

    def user_began(self) -> None:
        """A reply that does not hold the floor is now out of date too."""
        self._user_speaking = True
        if self._detached:
            self.cancel()

    def user_finished(self, words: str) -> None:
        """In `duplex` mode the speech model is answering by itself, and a tool may have something to add."""
        self._user_speaking = False
        if (
            self._call.options.mode == "duplex"
            and self._tools(self._call.options, self.settings)
            and (words or self._untold)
        ):
            self._begin(self._tell_results(), detached=True)

    def cancel(self, detached_too: bool = True) -> None:
        """Tools that have started go on."""
        if self._detached and self.replying and not detached_too:
            return
        if self._reply:
            self._reply.cancel()
        self._reply = self._say = None
        self.asides.reply_cancelled()
        self._drop_draft()

    def reply_lost_the_floor(self) -> None:
        self._is_expected = False
        self.cancel(detached_too=False)
        self.tell_if_untold()

    def make_way(self) -> None:
        """A cue, a question or a new voice needs the floor. A reply that only waits for its tools lets it have that."""
        if self._say and self._holding and self._reply:
            reply, self._set_aside = self._holding
            self._reply.cancel()
            self._reply = self._say = None
            self._call.tell(ResponseDone(spoken=True))
            self._call.instruct(AnswerText(reply, "", final=True, withdrawn=True))

    def say_during_tools(self, say: Say, is_private: bool) -> bool:
        """A `say` from inside a tool joins the reply that waits for it. Returns whether there is such a reply."""
        if joins := self._say and self.toolbox.running and say.when == "now":
            if is_private:  # an answer's text overtakes the `BeginPrivate`
                self._call.instruct(PrivateWords())
            self._say(say.text + "\n" * say.final)
        return bool(joins)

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

    # Three ways to deliver a reply

    def _begin(self, reply: Coroutine[Any, Any, None], detached: bool) -> None:
        if self._reply:
            self._reply.cancel()
        self._reply, self._detached = self._tasks.create_task(reply), detached

    async def _speak(self, wanted: ReplyWanted, settings: ResponseSettings, rounds: Rounds) -> None:
        letters = 0

        def say(text: str) -> None:
            nonlocal letters
            if text.strip():
                stage = "tools" if self.toolbox.running else "chat"
                self._call.instruct(Lap(stage, last=True, letters_before=letters))
            letters += sum(map(str.isalnum, text))
            self._call.instruct(AnswerText(wanted.reply, text))

        done = await self._converse(wanted.options, settings, say, rounds, fill=True)
        self._call.tell(done)
        failed = done.error is not None
        self._call.instruct(AnswerText(wanted.reply, "", final=True, withdrawn=done.awaits_client, failed=failed))

    async def _write(self, options: SessionOptions, settings: ResponseSettings) -> None:
        def write(text: str) -> None:
            written.append(text)
            self._call.tell(ResponseText(text))

        written = list[str]()
        try:
            done = await self._converse(options, settings, write, Rounds())
        finally:
            if text := "".join(written).strip():
                self._call.note(TranscriptEvent(text=text, role="agent", turn_id=0, final=True))
        self._call.tell(dataclasses.replace(done, spoken=False))

    async def _tell_results(self) -> None:
        """Only what follows a tool's result is spoken. The rest, the speech model has covered by itself."""
        pieces = list[str]()
        done = await self._converse(self._call.options, self.settings, None, Rounds(), on_result_told=pieces.append)
        if pieces or (done.error and self._untold):
            self._call.instruct(SayAtPause(pieces[0] if pieces else None))

    def _tool_finished(self) -> None:
        self._untold = True
        self.tell_if_untold()

    def tell_if_untold(self) -> None:
        """If a result's reply was cancelled and no other is coming, it is told at the next pause."""
        if not self._untold or self.toolbox.running or self.replying or self._call.is_occupied or self._closed:
            return
        if self._set_aside and not self._is_expected:
            self._call.instruct(RespondAtPause(after=self._latest_reply))
        elif not (self._set_aside or self._user_speaking):
            self._begin(self._tell_results(), detached=True)

    # The loop

    async def _converse(
        self,
        options: SessionOptions,
        settings: ResponseSettings,
        deliver: Callable[[str], None] | None,
        rounds: Rounds,
        fill: bool = False,
        on_result_told: Callable[[str], None] = lambda text: None,
    ) -> ResponseDone:
        """`deliver` takes the words as they come. With `fill`, it is also given one filler while tools run."""
        history = self._history if settings.history is None else self._history.blank()
        tokens, spoken, preamble = (0, 0, 0), False, ""
        for edit in settings.history or ():
            history.take(edit)
        speaks = fill
        if not rounds.made:
            self.toolbox.failed.clear()
        while True:
            if self.toolbox.running:
                self._say = deliver if speaks else None
                if self._call.is_occupied:
                    self.make_way()
                    await asyncio.sleep(0)  # for that to cancel this
                if await self._await_tools(deliver if fill else None):
                    fill, spoken = False, True
                self._say, options = None, self._call.options  # a tool may have handed the call over
            if rounds.made:
                settings = dataclasses.replace(settings, tool_choice="auto" if rounds.left else "none")
            prompt = options.prompt
            if not deliver:
                prompt = f"{DEFAULT_PROMPT if prompt is None else prompt}\n\n{BACKGROUND_PROMPT}"
            if await self._lookup.search(options.knowledge, history.messages(prompt)):
                self._call.instruct(Lap("knowledge"))
            messages = history.messages(prompt)
            if not deliver and messages[-1]["role"] == "assistant":
                messages.pop()  # it was said meanwhile, and the chat model would take it for its own answer
            draft = self._draft_for(messages, options, settings, may_be_empty=bool(preamble) or not deliver)
            async for piece in draft.pieces():
                if deliver:
                    deliver(piece)
            self._draft, finish = None, draft.finish
            tokens = tokens[0] + finish.input_tokens, tokens[1] + finish.output_tokens, tokens[2] + finish.cached_tokens
            spoken |= bool(draft.text.strip())
            calls = draft.calls[:MAX_CALLS] if rounds.left and not draft.error else []
            preamble = draft.text.strip() if deliver else ""  # the history keeps only what the user was given
            rounds.left -= 1
            if calls and (doubt_s := self._sure_at - time.monotonic()) > 0:
                # If the user goes on, this is cancelled, and no tool has run on half of what they had to say.
                tools = self._tools(self._call.options, settings)
                if deliver and fill and not preamble and (filler := _filler_of(tools.get(call.name) for call in calls)):
                    self._say_filler(filler, deliver)
                    fill, spoken = False, True
                await asyncio.sleep(doubt_s)
            awaits_client = self._start_tools(
                calls, preamble, self._tools(self._call.options, settings), rounds.made, speaks
            )
            if awaits_client or not calls:
                break
            if deliver and preamble:  # it covers the wait, as a filler would
                deliver(" ")
                fill = False
            history = self._history
        if draft.error:
            log.warning("Session %s: the chat model failed. %s", self._call.id, draft.error)
            self._call.tell(ErrorEvent(code="answer_failed", message=draft.error))
        elif self._untold:
            self._untold = False
            on_result_told(draft.text)
        return ResponseDone(spoken, awaits_client, finish.truncated, tokens, draft.error)

    def _tools(self, options: SessionOptions, settings: ResponseSettings) -> dict[str, Tool]:
        """Where two have one name, a tool of the server's wins over a client's."""
        tools = (*settings.tools, *self._shared.tools, *options.tools)
        return {tool.name: tool for tool in sorted(tools, key=lambda tool: tool.invoke is not None)}

    def _start_tools(
        self, calls: list[ToolCall], preamble: str, tools: dict[str, Tool], made: dict[str, str], speaks: bool
    ) -> bool:
        """Returns whether one of them ends the reply. Ids are our own, since some servers repeat theirs.

        `made` has the ids of the last round's calls. One that is asked for again, with nothing new beside it, is a
        model going in circles, and does not run again.
        """
        ends_reply = False
        distinct: dict[str, ToolCall] = {}
        for call in calls:  # of twins the first is kept, which is the one that a server signs
            distinct.setdefault(_fingerprint(call), dataclasses.replace(call, id=new_call_id()))
        is_repeat = all(each in made and made[each] not in self.toolbox.failed for each in distinct)
        for fingerprint, call in distinct.items():
            if is_repeat:
                self._history.repeat_call(call, preamble, of=made[fingerprint])
            elif not self.toolbox.start(tools.get(call.name), call, preamble):
                ends_reply = True
                continue
            self._call.instruct(Lap("chat"))
            if preamble and speaks:
                self.asides.add(preamble, call.id)
            preamble = ""
            if self.asides.turn_id is not None:  # what is said from here on follows the result
                self._history.add(self.asides.turn_id, "assistant")
        made.clear()
        made |= {fingerprint: call.id for fingerprint, call in distinct.items()}
        return ends_reply

    async def _await_tools(self, say: Callable[[str], None] | None) -> bool:
        """Returns whether a filler was said: a tool's own at once, or else the stock one if the wait grows long."""
        running = self.toolbox.running.copy()
        filler = _filler_of(running.values())
        if say and filler is None and self._call.options.realtime:
            _, slow = await asyncio.wait(running, timeout=FILLER_AFTER_S)
            filler = FILLER if slow and self._call.options.in_english(self._listener.language) else None
        if say and filler:
            self._say_filler(filler, say)
        await asyncio.wait(running)  # cancelling this wait leaves them running
        self._call.instruct(Lap("tools"))
        return bool(say and filler)

    def _say_filler(self, filler: str, say: Callable[[str], None]) -> None:
        self.asides.add(filler)
        say(f"{filler}\n")

    # Drafts

    def _draft_for(
        self, messages: list[Message], options: SessionOptions, settings: ResponseSettings, may_be_empty: bool = False
    ) -> Draft:
        """The speculative one, if it asked the same."""
        messages = self._lookup.with_passages(options.knowledge, messages)
        if settings.briefing:
            prompts = 1 if messages and messages[0]["role"] == "system" else 0
            messages.insert(prompts, {"role": "system", "content": settings.briefing})
        messages += [{"role": "system", "content": settings.instructions}] if settings.instructions else []
        specs = [tool.spec for tool in self._tools(options, settings).values()]
        temperature = 0 if options.greedy else self._temperature
        sampling = settings.max_tokens, options.seed, temperature
        request = ChatRequest(messages, specs, settings.tool_choice, *sampling, self._call.id, may_be_empty)
        if not self._draft or self._draft.request != request or self._draft.error:
            self._drop_draft()
            self._draft = Draft(self._chat, request, self._tasks)
        return self._draft

    async def _anticipate(self, draft: Draft) -> None:
        """Have the voice make the first clause while the turn is still ending."""
        self._discard_anticipated()
        async for _ in draft.pieces():
            if draft is not self._draft or self.replying or len(draft.text) > MAX_ANTICIPATED_CHARS:
                return
            if draft.text:
                self._call.instruct(Anticipate(draft.text, draft.done))
                self._anticipated = True

    def _discard_anticipated(self) -> None:
        """It does no harm if the voice has gone on to say it."""
        if self._anticipated:
            self._call.instruct(Anticipate(""))
        self._anticipated = False

    def _drop_draft(self) -> None:
        if self._draft:
            self._draft.cancel()
            self._discard_anticipated()
        self._draft = None


def _filler_of(tools: Iterable[Tool | None]) -> str | None:
    return next((tool.opening_filler for tool in tools if tool and tool.opening_filler is not None), None)


def _fingerprint(call: ToolCall) -> str:
    arguments = parse_arguments(call.arguments)
    return json.dumps([call.name, call.arguments if arguments is None else arguments], sort_keys=True)
