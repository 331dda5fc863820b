"""People's calls to a bank, played to examples/bank.py over the phone format. Counts the tasks that it completes.

FOLDER has callers' channels from HarperValleyBank, each beside a JSON file with its `task` and timed `transcript`.
They were speaking to a person, so their turns come in their own order whatever the agent asks. What they were never
asked for is added: the PIN and the card number by keys, and a typed yes to each "Shall I" but a transfer.
"""

import argparse
import asyncio
import itertools
import json
import re
import time
from pathlib import Path

import numpy as np

from duplex.frames import FRAME_S, FRAME_SAMPLES, SAMPLE_RATE, SILENT_FRAME
from duplex.streaming.files import AudioFile
from duplex_clients.conversations.phone import PhoneCall
from duplex_clients.conversations.script import Phone
from duplex_clients.harness.dialects import Access

QUIET_S, PATIENCE_S, MARGIN_S = 1.5, 20, 0.3
KEYS = {"your PIN.": "1234#", "card number?": "4242424242424242#"}
WANTED = {  # the tool, and the task's fields that its result must have, in order
    "replace card": ("replace_card", "replacement card type"),
    "check balance": ("check_balance", "balance check account type"),
    "transfer money": ("move_money", "transfer amount", "transfer destination account"),
    "schedule appointment": ("book_appointment", "day", "time"),
    "order checks": ("order_checks", "home address"),
    "reset password": ("reset_password", "phone"),
    "pay bill": ("pay_bill", "money amount"),
}


def turns_of(path, transcript):
    pcm = AudioFile(path).read()
    for role, run in itertools.groupby(transcript, lambda each: each["role"]):
        if role == "caller" and (parts := list(run)):
            start, end = parts[0]["start_s"] - MARGIN_S, parts[-1]["end_s"] + MARGIN_S
            yield pcm[max(0, int(start * SAMPLE_RATE)) : int(end * SAMPLE_RATE)]


async def converse(url, turns):
    """Returns the call's transcripts and tool events."""
    events, speaking, active_at = [], False, time.monotonic()

    async def listen():
        nonlocal speaking, active_at
        async for event in line:
            if event.type == "turn" and event.kind in ("agent_started", "agent_ended"):
                speaking, active_at = event.kind == "agent_started", time.monotonic()
            elif event.type in ("transcript", "tool"):
                events.append(event)

    async def play(pcm):
        pcm, began = np.pad(pcm, (0, -len(pcm) % FRAME_SAMPLES)), time.monotonic()
        for count, frame in enumerate(pcm.reshape(-1, FRAME_SAMPLES), 1):
            await asyncio.sleep(began + count * FRAME_S - time.monotonic())
            await line.send(frame)

    async with PhoneCall(url, Access(), Phone(), {}) as line:
        listening = asyncio.create_task(listen())
        while not listening.done():
            asked_at = time.monotonic()
            while speaking or time.monotonic() < (
                active_at + QUIET_S if active_at > asked_at else asked_at + PATIENCE_S
            ):
                await play(np.tile(SILENT_FRAME, 4))
            said = [each.text for each in events if each.type == "transcript" and each.role == "agent"][-1]
            if keys := next((keys for question, keys in KEYS.items() if said.endswith(question)), ""):
                for key in keys:
                    await line.press(key)
            elif "Shall I" in said and active_at > asked_at:
                await line.send_text("No." if "a person" in said else "Yes.")
            elif (turn := next(turns, None)) is not None:
                await play(turn)
            else:
                listening.cancel()
                await asyncio.wait([listening])
                break
    return events


def plain(text):
    """A branch is open by day, so a time needs no AM or PM."""
    return re.sub(r":00|(?<=\d) ?[ap]\.?m\b|\W", "", str(text).casefold())


def is_done(task, events):
    if task["task_type"] == "get branch hours":
        return any(each.type == "transcript" and each.role == "agent" and "8:30" in each.text for each in events)
    tool, *fields = WANTED[task["task_type"]]
    results = [plain(each.result) for each in events if each.type == "tool" and each.name == tool and each.result]
    return bool(results) and bool(re.search(r"\D*".join(plain(task[name]) for name in fields), results[-1]))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--url", default="ws://localhost:8998", help="a server with --agent examples/bank.py:bank")
    parser.add_argument("--at-once", type=int, default=1)
    given = parser.parse_args()
    if not (paths := sorted(given.folder.glob("*.json"))):
        parser.error(f"{given.folder} has no call's JSON file")
    lines = asyncio.Semaphore(given.at_once)

    async def attempt(path):
        call = json.loads(path.read_text("utf-8"))
        async with lines:
            events = await converse(given.url, turns_of(path.with_name(call["file"]), call["transcript"]))
        print(f"\n{path.stem}: {'done' if (done := is_done(call['task'], events)) else 'NOT DONE'}: {call['task']}")
        for each in events:
            told = f"{each.name}{each.arguments}: {each.result or each.error}" if each.type == "tool" else each.text
            print(f"  {getattr(each, 'role', 'tool')}: {told}", flush=True)
        return done

    outcomes = await asyncio.gather(*map(attempt, paths))
    print(f"{sum(outcomes)} of {len(outcomes)} tasks were completed.")


if __name__ == "__main__":
    asyncio.run(main())
