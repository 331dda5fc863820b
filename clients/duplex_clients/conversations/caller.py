"""Has one conversation in real time, with a microphone that never stops."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from duplex import DuplexError, DuplexSession, Event
from duplex.frames import FRAME_S, FRAME_SAMPLES, SILENT_FRAME, Pcm
from duplex_clients.conversations.checks import Observed, Transferred, missing, wrong
from duplex_clients.conversations.phone import PhoneCall
from duplex_clients.conversations.script import Step, TestCase, listed
from duplex_clients.harness.trace import sound_in

SETTLE_S = 1.0  # of quiet after a reply, in case more follows
POLL_S = 0.02
KEY_S = 0.1  # from one key to the next


@dataclass
class Outcome:
    name: str
    seconds: float = 0.0
    differences: list[str] = field(default_factory=list)
    error: str | None = None  # the call itself failed
    transcript: list[str] = field(default_factory=list)


class Caller:
    """`speech` has the audio of each step that says or plays something, by the step's title."""

    def __init__(self, session: DuplexSession | PhoneCall, conversation: TestCase, speech: Mapping[str, Pcm]) -> None:
        self._session, self._conversation, self._speech = session, conversation, speech
        self._seen = Observed()
        self._frames: deque[Pcm] = deque()  # still to be spoken
        self._spoke_until = self._active_at = 0.0
        self._agent_since: float | None = None  # while it is speaking
        self._user_is_speaking = False
        self._delays_ms: dict[int, float] = {}  # of each of its turns
        self._failure: DuplexError | None = None

    async def run(self) -> Outcome:
        outcome, began = Outcome(self._conversation.name), time.monotonic()
        try:
            async with self._session:
                self._spoke_until = time.monotonic()
                tasks = [asyncio.create_task(self._speak()), asyncio.create_task(self._listen())]
                try:
                    await self._take_steps(outcome)
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)  # speaking fails once the agent hangs up
        except DuplexError as error:
            outcome.error = f"{error.message} ({error.code})"
        outcome.seconds = time.monotonic() - began
        return outcome

    async def _take_steps(self, outcome: Outcome) -> None:
        """The first that differs ends the conversation, since the rest would answer something else."""
        steps = self._conversation.steps
        for number, (step, following) in enumerate(itertools.zip_longest(steps, steps[1:]), 1):
            outcome.transcript.append(f"{number}. {step.title}")
            try:
                differences = await self._act(step) or await self._check(step, following)
            finally:
                outcome.transcript += [f"   {line}" for line in self._seen.lines()]
            if differences:
                outcome.differences = [f"Step {number} ({step.title}): {each}" for each in differences]
                return
            if following:
                self._seen = self._left_for(following, step)

    def _left_for(self, following: Step, step: Step) -> Observed:
        """A step lasts until the agent is quiet, so it may have seen what the next one listens for."""
        seen, left = self._seen, Observed(hung_up=self._seen.hung_up)
        if following.title != "listen":
            return left
        if following.expect.says:
            left.said = seen.turns_after(listed(step.expect.says))
            left.delay_ms = self._delays_ms.get(min(left.said, default=-1))
        left.transfer = None if step.expect.transfers_to else seen.transfer
        return left

    async def _act(self, step: Step) -> list[str]:
        if step.title == "listen":
            return []
        if step.over_agent_ms is not None:
            if await self._until(lambda: self._agent_since is not None) and self._agent_since:
                await asyncio.sleep(self._agent_since + step.over_agent_ms / 1000 - time.monotonic())
            if self._agent_since is None:
                return ["The agent was not speaking, so there was nothing to talk over."]
        if self._seen.hung_up:
            return ["The agent had already hung up."]
        self._seen = Observed(errors=self._seen.errors, talked_over=None if step.over_agent_ms is None else "")
        if step.type:
            self._spoke_until = self._active_at = time.monotonic()
            await self._session.send_text(step.type)
        elif step.press:
            assert isinstance(self._session, PhoneCall)
            for key in step.press.replace(" ", "").replace("-", ""):
                await asyncio.sleep(KEY_S)
                self._spoke_until = self._active_at = time.monotonic()
                await self._session.press(key)
        else:
            pcm = self._speech[step.title]
            self._frames += list(np.pad(pcm, (0, -len(pcm) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES))
            while self._frames and not (self._seen.hung_up or self._failure):
                await asyncio.sleep(POLL_S)
        return []

    async def _check(self, step: Step, following: Step | None) -> list[str]:
        """A step lasts until the agent has done what is expected and fallen quiet, unless the next talks over it."""
        expect, seen = step.expect, self._seen
        cuts_in = following is not None and following.over_agent_ms is not None
        leaves = expect.hangs_up or expect.transfers_to
        needs_reply = step.title != "listen" and step.over_agent_ms is None and not leaves
        # Prohibitions are all met before anything has happened, so they wait for a turn to judge.
        awaits_turn = needs_reply or bool(expect.never_says or expect.never_tool)
        awaits_turn |= step.title == "listen" and not missing(expect, Observed())

        def is_over() -> bool:
            quiet = self._agent_since is None and not self._user_is_speaking
            settled = cuts_in or (quiet and time.monotonic() - self._active_at > SETTLE_S)
            return bool(wrong(expect, seen)) or (
                settled and not missing(expect, seen) and bool(seen.said or not awaits_turn)
            )

        ended = await self._until(is_over)
        if differences := wrong(expect, seen) or missing(expect, seen):
            return differences
        if needs_reply and not seen.said:
            return ["The agent did not reply."]
        if ended or seen.hung_up or (awaits_turn and not seen.said):
            return []
        return [f"The agent was still speaking after {self._conversation.timeout_s:g} s."]

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """False if the step's time ran out, or the agent hung up."""
        deadline = time.monotonic() + self._conversation.timeout_s
        while not condition():
            if self._failure:
                raise self._failure
            if self._seen.hung_up or time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_S)
        return True

    async def _speak(self) -> None:
        began = time.monotonic()
        for count in itertools.count(1):
            await asyncio.sleep(began + count * FRAME_S - time.monotonic())
            frame = self._frames.popleft() if self._frames else SILENT_FRAME
            if sound := sound_in(frame):
                self._spoke_until = self._active_at = time.monotonic() - FRAME_S + sound[1]
            await self._session.send(frame)

    async def _listen(self) -> None:
        try:
            async for event in self._session:
                self._take(event, time.monotonic())
            self._seen.hung_up = True
        except DuplexError as error:
            self._failure = error

    def _take(self, event: Event | Transferred, now: float) -> None:
        seen = self._seen
        if isinstance(event, Transferred):
            seen.transfer, self._active_at = event, now
            return
        if event.type != "audio":
            self._active_at = now
        if event.type == "audio":
            if event.turn_id in seen.said and sound_in(event.pcm):
                delay_ms = self._delays_ms.setdefault(event.turn_id, max(0, now - self._spoke_until) * 1000)
                seen.delay_ms = delay_ms if seen.delay_ms is None else seen.delay_ms
        elif event.type == "text" and event.turn_id in seen.said:
            seen.said[event.turn_id] += event.text
        elif event.type == "text" and seen.talked_over is not None:
            seen.talked_over += event.text
        elif event.type == "transcript" and event.role == "user":
            seen.heard[event.turn_id] = event.text
        elif event.type == "tool":
            seen.tools.append(event)
        elif event.type == "error":
            seen.errors.append(f"The call reported {event.code}: {event.message}")
        elif event.type == "turn":
            seen.interrupted |= event.kind == "interrupted"
            if event.kind in ("interrupted", "user_started"):
                seen.talked_over = None
            if event.kind == "agent_started":
                seen.said[event.turn_id], self._agent_since = "", now
            elif event.kind == "agent_ended":
                self._agent_since = None
                if seen.talked_over is not None:
                    seen.said.setdefault(event.turn_id, seen.talked_over)
            elif event.kind in ("user_started", "user_ended"):
                self._user_is_speaking = event.kind == "user_started"
            elif event.kind == "backchannel" and event.text:
                seen.heard[-1] = event.text
