"""One conversation, the same whether the engine is in this process or across a socket."""

import asyncio
import contextlib
import dataclasses
import numbers
import os
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from duplex.commands import (
    ANSWER_WITHIN_S,
    MAX_SOUND_S,
    Announce,
    Ask,
    AwaitReply,
    BeginPrivate,
    Clear,
    Commit,
    Cue,
    End,
    EndPrivate,
    Interrupt,
    Play,
    Played,
    Respond,
    Say,
    SendText,
    Update,
    WireCommand,
)
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ErrorEvent, Event, TranscriptEvent, TurnEvent, WarningEvent
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.options import check_session_options, check_update
from duplex.options.rules import integer
from duplex.streaming.dialogue_log import DialogueLog
from duplex.streaming.files import AudioFile
from duplex.streaming.link import Link, new_request_id
from duplex.streaming.pcm import as_mono, to_int16
from duplex.streaming.resample import Resampler
from duplex.tools import build_schemas

REPLY_FAILED = ("transcription_failed", "answer_failed")  # the turn that follows is only the apology


@dataclasses.dataclass(frozen=True, eq=False)
class Reply:
    """One whole turn of the agent's. `events` is all that was read on the way, such as transcripts and tools."""

    text: str
    pcm: Pcm = dataclasses.field(repr=False)
    turn_id: int
    events: list[Event] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Said:
    """What the caller heard. It is `interrupted` if that was not all, for whatever reason."""

    text: str
    interrupted: bool


def _read_sound(sound: Any, rate: int) -> bytes:
    if isinstance(sound, str | os.PathLike | bytes):
        return to_int16(AudioFile(sound if isinstance(sound, bytes) else Path(sound).expanduser()).read(MAX_SOUND_S))
    if not integer(8000, 192_000).accepts(rate):
        raise DuplexError("invalid_argument", "rate must be a whole number from 8000 to 192000.")
    resampler, pcm = Resampler(rate, SAMPLE_RATE), np.nan_to_num(as_mono(sound), posinf=0, neginf=0)
    return to_int16(np.concatenate([resampler.push(pcm), resampler.flush()]))


def _ends_reply(event: Event) -> bool:
    return (
        event.kind == "agent_ended" if event.type == "turn" else event.type == "warning" and event.code == "no_response"
    )


class DuplexSession:
    """Get one from `DuplexSession.connect` or `Engine.session`, enter it with `async with`, and iterate over it.

    Leaving the block hangs up. A fatal error is raised as DuplexError; an `error` event is recoverable.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._entered = self._open = self._ended = False
        self._says = 0  # streamed ones
        self._replies_read = 0
        self._sending, self._saying = asyncio.Lock(), asyncio.Lock()
        self._log = DialogueLog(link.options.history)
        link.outbox.observers.append(self._log.take)

    @classmethod
    def connect(cls, url: str, *, api_key: str | None = None, **options: Any) -> Self:
        """A session on the server at `url`, such as "ws://localhost:8998"."""
        from duplex.streaming.client import RemoteLink  # the engine alone does not need websockets

        return cls(RemoteLink(url, api_key, check_session_options(options)))

    @property
    def id(self) -> str:
        """The call's name in the server's log. A remote session has it once it is open."""
        return self._link.id

    @property
    def history(self) -> list[dict[str, Any]]:
        """The conversation so far as chat messages, without private turns. The option `history` takes the same."""
        return self._log.messages

    async def __aenter__(self) -> Self:
        if self._entered:
            raise DuplexError("session_closed", "A session can be entered only once. Make a new one.")
        self._entered = True
        try:
            await self._link.open()
        except BaseException:
            await self._link.close()
            raise
        self._open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._link.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._require_open()
        while event := await self._link.receive():
            if isinstance(event, Event):
                self._replies_read += _ends_reply(event)
                return event
        raise StopAsyncIteration

    async def send(self, pcm: Any) -> None:
        """Send audio of any length: float32 or int16, NumPy or torch. Waits while the input buffer is full."""
        samples = as_mono(pcm)
        async with self._sending:
            self._require_input()
            await self._link.send(samples)

    async def send_text(self, text: str) -> None:
        """Take a turn in writing."""
        await self._after_audio(SendText(text))

    async def reply(self) -> Reply:
        """Read events up to the end of the agent's next turn, and return that turn. Do not iterate meanwhile."""
        async with self._sending:
            if not self._ended:
                await self._if_running(AwaitReply(self._replies_read))
        events, ended = [], None
        async for event in self:
            events.append(event)
            if isinstance(event, TranscriptEvent) and event.turn_id == ended:
                if failure := next((e for e in events if isinstance(e, ErrorEvent) and e.code in REPLY_FAILED), None):
                    raise DuplexError(failure.code, failure.message)
                audio = [each.pcm for each in events if isinstance(each, AudioEvent) and each.turn_id == ended]
                return Reply(event.text, np.concatenate([np.zeros(0, np.float32), *audio]), event.turn_id, events)
            if isinstance(event, TurnEvent) and _ends_reply(event):
                ended = event.turn_id
            elif isinstance(event, ErrorEvent) and event.code == "text_unsupported":
                raise DuplexError(event.code, event.message)
            elif isinstance(event, WarningEvent) and _ends_reply(event):
                cause = next((each for each in events if isinstance(each, ErrorEvent)), event)
                raise DuplexError(cause.code, cause.message)
        raise DuplexError("session_closed", "The call ended before the agent had replied.")

    async def commit(self) -> None:
        """End the user's turn."""
        await self._after_audio(Commit())

    async def clear(self) -> None:
        """Forget the input of a user's turn that has not ended."""
        await self._after_audio(Clear())

    async def respond(self) -> None:
        """Have the agent speak now."""
        self._require_input()
        await self._link.command(Respond())

    async def interrupt(self) -> None:
        """Silence the agent from its next frame. The conversation so far is kept."""
        self._link.outbox.cancel_say(self._says)  # the engine knows nothing of one that has no words yet
        await self._if_running(Interrupt())

    async def say(
        self,
        text: str | AsyncIterable[str],
        when: Literal["now", "pause"] = "now",
        *,
        interruptible: bool = True,
        wait: bool = False,
    ) -> Said | None:
        """Have the agent say `text`, whole or as it is produced. An interruption stops the reading of a stream.

        With `when="pause"`, the text waits until nobody is speaking. So does text that you `wait` for, or that is not
        `interruptible`, and it then has a turn of its own.
        """
        blank = Say("", final=False, when=when)
        if wait or not interruptible:
            whole = "".join([piece async for piece in text]) if isinstance(text, AsyncIterable) else text
            return await self._cue(Announce(new_request_id(), whole, bool(interruptible)), wait)
        async with self._saying:
            self._require_input()
            if isinstance(text, AsyncIterable):
                self._says += 1
                await self._stream(text, dataclasses.replace(blank, id=self._says))
            else:
                await self._link.command(Say(text, when=when))
        return None

    async def play(
        self, sound: Any, *, rate: int = SAMPLE_RATE, loop: bool = False, interruptible: bool = True, wait: bool = False
    ) -> Said | None:
        """Play an audio file, or samples at `rate`, at the next pause. A loop lasts until the agent next speaks."""
        self._require_input()
        samples = await asyncio.to_thread(_read_sound, sound, rate)
        return await self._cue(Play(new_request_id(), samples, bool(interruptible), bool(loop)), wait)

    async def _cue(self, cue: Cue, wait: bool) -> Said | None:
        self._require_input()
        if not wait:
            await self._link.command(cue)
            return None
        finished = await self._link.request(cue)
        return Said(finished.text or "", finished.interrupted)

    async def ask(
        self, question: str, *, digits: int = 0, timeout_s: float = ANSWER_WITHIN_S, pause_s: float = 0
    ) -> str | None:
        """The caller's answer, to which the model does not reply. With `digits`, that many, spoken or keyed.

        It asks again after `timeout_s` of silence or a wrong count, and gives None after three tries or a hang-up.
        With `pause_s`, the answer has every turn until the caller has been quiet for that long.
        """
        self._require_input()
        ask = Ask(new_request_id(), question, digits, timeout_s=timeout_s, pause_s=pause_s)
        return (await self._link.request(ask)).text

    async def confirm(self, question: str, *, timeout_s: float = ANSWER_WITHIN_S) -> bool:
        """True only if the caller heard the whole question, and said yes."""
        self._require_input()
        answer = await self._link.request(Ask(new_request_id(), question, yes_or_no=True, timeout_s=timeout_s))
        return answer.text == "yes"

    async def _stream(self, pieces: AsyncIterable[str], blank: Say) -> None:
        outbox = self._link.outbox

        async def stop_when_cancelled() -> None:
            await outbox.changed.wait_until(lambda: outbox.cancelled_say >= (blank.id or 0) or outbox.closed)
            reading.reschedule(0)

        watcher = asyncio.create_task(stop_when_cancelled())
        try:
            async with asyncio.timeout(None) as reading:  # expiring it stops the iterable even while it waits
                async for piece in pieces:
                    await self._link.command(dataclasses.replace(blank, text=piece))
                    await asyncio.sleep(0)  # an iterable that never waits can be stopped too
        except TimeoutError:
            if not reading.expired():
                raise
            self._link.raise_if_closed()
        finally:
            watcher.cancel()
            await self._if_running(dataclasses.replace(blank, final=True))

    async def played(self, turn_id: int, ms: float) -> None:
        """Report how much of an agent's turn has been heard, so that its transcript keeps only that."""
        plain: list[Any] = [float(value) if isinstance(value, numbers.Real) else value for value in (turn_id, ms)]
        await self._if_running(Played(*plain))

    async def update(self, **options: Any) -> None:
        """Change the prompt, the tools, the voice or the turn settings, all at once. None means the default."""
        self._require_input()
        changes = check_update(options)
        await build_schemas(changes.get("tools", ()))
        await self._link.command(Update(changes))

    @contextlib.asynccontextmanager
    async def private(self) -> AsyncIterator[None]:
        """Nothing that is heard, keyed or said in the block reaches a model's history, a recording or a log.

        Your own events still have it all. The user's turns get no reply but what you `say`.
        """
        await self._after_audio(BeginPrivate())
        try:
            yield
        finally:
            async with self._sending:
                await self._if_running(EndPrivate())

    async def end(self) -> None:
        """Send no more. The agent finishes, and then iteration stops."""
        async with self._saying, self._sending:
            if not self._ended:
                await self._if_running(End())
                self._ended = True

    async def _after_audio(self, command: WireCommand) -> None:
        async with self._sending:
            self._require_input()
            await self._link.command(command)

    async def _if_running(self, command: WireCommand) -> None:
        """For commands that may cross with the call's end, and are then beside the point."""
        self._require_open()
        try:
            await self._link.command(command)
        except DuplexError as error:
            if error.code != "session_closed":
                raise

    def _require_open(self) -> None:
        if not self._open:
            raise DuplexError("session_closed", "The session is not open. Enter it with `async with`.")

    def _require_input(self) -> None:
        self._require_open()
        if self._ended:
            raise DuplexError("session_closed", "end() was called, so the session takes no more input.")
