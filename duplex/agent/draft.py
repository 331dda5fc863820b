"""A chat model's answer, as it is being written."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from duplex.backends.llm.base import Chat, ChatRequest, Finish
from duplex.errors import DuplexError
from duplex.events import ToolCall
from duplex.options import MAX_TEXT_CHARS
from duplex.system.failures import log_failure
from duplex.system.signal import Signal


class Draft:
    """It may be begun before the user's turn ends, so nobody may ever hear it. It only collects its tool calls."""

    def __init__(self, chat: Chat, request: ChatRequest, tasks: asyncio.TaskGroup) -> None:
        self.request = request
        self.text = ""
        self.calls: list[ToolCall] = []
        self.finish = Finish()
        self.error: str | None = None
        self.done = False
        self._changed = Signal()
        self._task = tasks.create_task(self._write(chat))

    def cancel(self) -> None:
        self._task.cancel()
        self._end()

    async def pieces(self) -> AsyncIterator[str]:
        """Its text from the start, as it grows."""
        given = 0
        while given < len(self.text) or not self.done:
            await self._changed.wait_until(lambda: self.done or len(self.text) > given)  # noqa: B023
            piece, given = self.text[given:], len(self.text)
            yield piece

    async def _write(self, chat: Chat) -> None:
        try:
            async with contextlib.aclosing(chat.stream(self.request)) as parts:
                async for part in parts:
                    if isinstance(part, ToolCall):
                        self.calls.append(part)
                    elif isinstance(part, Finish):
                        self.finish = part
                    else:
                        self.text = (self.text + part)[:MAX_TEXT_CHARS]
                        self._changed.notify()
                    if len(self.text) == MAX_TEXT_CHARS:
                        break
                    await asyncio.sleep(0)  # an answerer that never waits must not hold the loop
            if not (self.text.strip() or self.calls or self.finish.truncated or self.request.may_be_empty):
                self.error = "The chat model's answer was empty."
        except DuplexError as error:
            self.error = error.message
        except (Exception, SystemExit) as error:
            log_failure("The answerer failed")
            self.error = f"The answerer failed with {type(error).__name__}."
        finally:
            self._end()

    def _end(self) -> None:
        self.done = True
        self._changed.notify()
