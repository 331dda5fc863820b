"""How many strings of digits `duplex serve --model parrot` repeats rightly, in each mode, over concurrent calls.

python -m benchmarks.parrot FSDD [--strings 160] [-- flags for the server]

FSDD is a checkout of github.com/Jakobovski/free-spoken-digit-dataset.
A string is one speaker's takes, as they were recorded.
"""

import argparse
import asyncio
import random
from pathlib import Path

from duplex import DuplexSession
from duplex.streaming.files import AudioFile
from tests.support.audio import joined, silence
from tests.support.cli import REAL, served
from tests.support.conversation import converse, of_type
from tests.support.parrot import words

GAPS_S = 0.05, 0.3  # between takes


def strings(folder, takes, count):
    rng, speakers = random.Random(0), sorted({file.name.split("_")[1] for file in folder.glob("recordings/*.wav")})
    for index in range(count):
        speaker, digits = rng.choice(speakers), rng.choices("0123456789", k=1 + index % 4)
        files = [folder / f"recordings/{digit}_{speaker}_{rng.choice(takes)}.wav" for digit in digits]
        parts = [part for file in files for part in (silence(rng.uniform(*GAPS_S)), AudioFile(file).read())]
        yield words(digits), joined(silence(0.2), *parts, silence(1.4 + 0.8 * len(digits))), files


async def score(url, mode, asked, calls):
    """Whether all that the agent said, in each call, was the string."""
    room = asyncio.Semaphore(calls)

    async def call(seed, wanted, pcm, files):
        async with room:
            events = await converse(DuplexSession.connect(url, mode=mode, realtime=False, seed=seed), pcm)
        said = "".join(event.text for event in of_type(events, "text")).strip()
        if said != wanted:
            print(f"  {mode}: {said!r} for {' '.join(file.stem for file in files)}", flush=True)
        return said == wanted

    return await asyncio.gather(*(call(seed, *each) for seed, each in enumerate(asked)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fsdd", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--strings", type=int, default=160)
    parser.add_argument("--calls", type=int, default=8, help="at once")
    parser.add_argument("--tuning", action="store_true", help="use takes 5 to 9, and leave 0 to 4 for the final figure")
    arguments = parser.parse_intermixed_args()
    asked = list(strings(arguments.fsdd, range(5, 10) if arguments.tuning else range(5), arguments.strings))
    with served("--model=parrot", *arguments.flags, command=REAL) as server:
        for mode in ("duplex", "turn"):
            right = asyncio.run(score(server.url, mode, asked, arguments.calls))
            by_length = ", ".join(f"{sum(right[n::4])}/{len(right[n::4])}" for n in range(4))
            print(f"{mode}: {sum(right) / len(right):.1%} of {len(right)}. With 1 to 4 digits: {by_length}", flush=True)


if __name__ == "__main__":
    main()
