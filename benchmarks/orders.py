"""Spoken coffee orders in, tool calls out, through the cascade on its default settings.

It takes a checkout of https://github.com/Picovoice/speech-to-intent-benchmark: 619 orders from over 50 people. Each is
mixed with kitchen noise as that benchmark mixes it, and is one call. Its labels also say how much milk or sugar, which
this tool does not ask for. Duplex was tuned on the files whose names begin with 0 to 7, so the rest are the default.
"""

import argparse
import asyncio
import json
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np

from duplex import Engine
from duplex.frames import SAMPLE_RATE
from duplex.streaming.files import AudioFile
from duplex_clients.cli.flags import add_engine_arguments, engine_settings

Drink = Literal[
    "americano", "cappuccino", "coffee", "drip coffee", "espresso",
    "house coffee", "iced coffee", "iced mocha", "latte", "mocha",
]  # fmt: skip
Size = Literal["small", "medium", "large", "eight ounce", "twelve ounce", "sixteen ounce", "twenty ounce"]
Roast = Literal["light roast", "medium roast", "dark roast"]
Shots = Literal["single shot", "double shot", "triple shot"]
Milk = Literal["milk", "skim milk", "whole milk", "soy milk", "almond milk", "cream"]
Sweetener = Literal["sugar", "brown sugar", "sweetener"]

PROMPT = "You take orders at a coffee shop."
ARGUMENTS = {"coffeeDrink": "drink", "numberOfShots": "shots", "milkAmount": "milk", "sugarAmount": "sweetener"}
AMOUNT = re.compile(r"^(a little bit of|a bit of|a lot of|lots of|some) ")
ENERGY_SAMPLES = 2048 * SAMPLE_RATE // 16_000  # the benchmark compares the loudest stretches of this length


def order(
    drink: Drink,
    size: Size | None = None,
    roast: Roast | None = None,
    shots: Shots | None = None,
    milk: Milk | None = None,
    sweetener: Sweetener | None = None,
) -> str:
    """Order a drink."""
    return "Ordered."


def loudest(pcm):
    return np.square(pcm[: len(pcm) // ENERGY_SAMPLES * ENERGY_SAMPLES]).reshape(-1, ENERGY_SAMPLES).sum(1).max()


def orders(checkout, initials, snr_db, count):
    """Each one's name, its audio, and the arguments that it asks for. A file always gets the same stretch of noise."""
    labels = json.loads((checkout / "data/label/label.json").read_text("utf-8"))
    kitchen = AudioFile(checkout / "data/noise/kitchen.wav").read()
    for path in sorted(checkout.glob(f"data/speech/clean/[{initials}]*.wav"))[:count]:
        name, speech = path.name, AudioFile(path).read()
        noise = kitchen[zlib.crc32(name.encode()) % (len(kitchen) - len(speech)) :][: len(speech)]
        mixed = speech + noise * np.sqrt(loudest(speech) / loudest(noise) / 10 ** (snr_db / 10))
        wanted = {
            ARGUMENTS.get(slot, slot): AMOUNT.sub("", said.strip()) for slot, said in labels[name]["slots"].items()
        }
        yield name, (mixed / (2 * np.abs(mixed).max())).astype(np.float32), wanted


def faults(calls, wanted):
    """None of them, if the order became exactly one right call."""
    found = {
        "no call": not calls,
        "several calls": len(calls) > 1,
        "an invented argument": any(call.keys() - wanted.keys() for call in calls),
        "a missing argument": any(wanted.keys() - call.keys() for call in calls),
        "a wrong value": any(call[name] != wanted[name] for call in calls for name in call.keys() & wanted.keys()),
    }
    return [fault for fault, happened in found.items() if happened]


async def take(engine, pcm):
    """The arguments of each call that the model made, and what was said."""
    async with engine.session(prompt=PROMPT, tools=[order], realtime=False) as session:
        await session.send(pcm)
        await session.end()
        events = [event async for event in session]
    calls = [event.arguments for event in events if event.type == "tool"]
    said = [f"{event.role}: {event.text}" for event in events if event.type == "transcript"]
    return [{name: value for name, value in call.items() if value is not None} for call in calls], said


async def main(arguments):
    tally, total = Counter(), 0
    async with Engine(arguments.model or "cascade", **engine_settings(arguments)) as engine:
        for name, pcm, wanted in orders(arguments.checkout, arguments.initials, arguments.snr_db, arguments.count):
            calls, said = await take(engine, pcm)
            found, total = faults(calls, wanted), total + 1
            tally.update(found or ["exactly one right call"])
            print(f"{name[:8]}: {', '.join(found) or 'right'}", flush=True)
            if found:
                print(*said, f"called: {calls}", f"wanted: {wanted}", sep="\n", end="\n\n")
    for outcome, count in tally.most_common():
        print(f"{count} of {total} ({count / total:.0%}): {outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--initials", default="89abcdef", help="take the files whose names begin with one of these")
    parser.add_argument("--snr-db", type=float, default=12)
    parser.add_argument("--count", type=int, help="take only the first so many")
    add_engine_arguments(parser)
    asyncio.run(main(parser.parse_args()))
