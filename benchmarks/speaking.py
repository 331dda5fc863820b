"""Times a clause's first sound beside Piper's own `synthesize`, and what reading text costs the worker.

python -m benchmarks.speaking
"""

import statistics
import time

from piper import PiperVoice

from duplex.backends.tts.clauses import Clauses
from duplex.backends.tts.job import Clause, SynthesisJob
from duplex.backends.tts.local import download_voice
from duplex.backends.tts.piper import Piper, synthesise
from duplex.options import MAX_TEXT_CHARS, SessionOptions
from duplex.text.numbers import load_rules
from duplex.text.reader import Reader

ROUNDS = 7
CLAUSES = (
    "Sure,",
    "The capital of France is Paris.",
    "We have an opening with Doctor Smith on Tuesday morning and another one later that same afternoon.",
)
TEXTS = {
    "prose": "We have an opening on Tuesday morning, and another one later. ",
    "figures": "It is $120.50 on 03/04/2027 at 3:30pm. Call 415-555-0132. ",
    "hostile digits": "1 ",
    "hostile symbols": "1*2/3^4=$5-" * 14 + " ",
    "hostile links": "](" * 80 + " ",
    "hostile emoji": "😊" * 159 + " ",
}


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def first_sound():
    path, ours = download_voice("ljspeech"), Piper()
    ours.load(path)
    peer = PiperVoice.load(path)
    list(peer.synthesize("Ready."))
    for text in CLAUSES:
        rows = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            next(iter(peer.synthesize(text)))
            theirs, take, first = time.perf_counter() - started, SynthesisJob(Clause(text, path)), None
            started = time.perf_counter()
            for _ in synthesise(take, lambda method, *arguments: getattr(ours, method)(*arguments)):
                first = first or (time.perf_counter() - started if take.length else None)
            whole = time.perf_counter() - started
            rows.append((theirs * 1000, (first or whole) / theirs, whole / theirs))
        peer_ms, first, whole = zip(*rows, strict=True)
        print(
            f"{len(text.split()):2} words: Piper {spread(peer_ms, 0)} ms; first x{spread(first)}; all x{spread(whole)}"
        )


def reading():
    load_rules()
    for name, unit in TEXTS.items():
        clauses, costs = Clauses(Reader(SessionOptions())), []
        started = time.thread_time()
        clauses.add(unit * (MAX_TEXT_CHARS // len(unit)), final=True)
        adding = (time.thread_time() - started) * 1000
        while clauses:
            started = time.thread_time()
            clauses.take(hurry=False)
            costs.append((time.thread_time() - started) * 1000)
        print(f"{name}: {adding:.1f} ms to take in {MAX_TEXT_CHARS} characters, then {spread(costs)} ms a clause")


if __name__ == "__main__":
    reading()
    first_sound()
