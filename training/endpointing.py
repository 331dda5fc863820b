"""Fits the weights in `duplex/agent/endpointing.py`, and gives cuts against delay, cross-validated by speaker.

It takes the folders that `benchmarks.endpointing` does. A turn with no `speaker` goes with those whose file names
have the same start, up to an underscore.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import plot
from benchmarks.endpointing import read_turns
from duplex.agent.endpointing import EVEN_ODDS_MS, WEIGHTS, evidence, silence_needed_ms
from duplex.backends.smart_turn import SmartTurn
from duplex.backends.stt.base import Hints
from duplex.backends.stt.recognizer import WHISPER, load
from duplex.frames import FRAME_MS, level
from duplex.runtime.silero import SileroDetector
from duplex.turns.table import State
from duplex.turns.user_audio import PREROLL_FRAMES
from duplex.turns.voice import PAUSE_MS, CallerLevel
from duplex.turns.words import ending

SHORTEST_MS = 480  # the default `silence_ms`. A shorter pause never ends a turn, so it teaches nothing
MISSED_MS = 300  # a last pause that begins this long before the labelled end follows speech that was not detected
RIDGE = 1.0


class Pause(NamedTuple):
    at_ms: int
    length_ms: float  # infinite after the last speech
    found: dict
    without_sound: dict


def pauses_in(turn, detector, transcriber, turn_model):
    stream, caller, frames = detector.open(), CallerLevel(), turn["frames"]
    speech = [detector.detect([stream], [frame])[0] for frame in frames]
    speech = [ms * caller.hear(level(frame), ms, State.USER) for frame, ms in zip(frames, speech, strict=True)]
    spoken, asked = np.flatnonzero(speech).tolist(), turn.get("agent_before", "")
    for last, following in zip(spoken, [*spoken[1:], math.inf], strict=True):
        if (length_ms := (following - last - 1) * FRAME_MS) >= SHORTEST_MS:
            heard = slice(max(0, spoken[0] - PREROLL_FRAMES), last + 1 + PAUSE_MS // FRAME_MS)
            pcm = np.concatenate(frames[heard])
            words = ending(transcriber.hear(pcm, Hints()).text, asked=asked)
            found = (evidence(finished, words, asked, speech[heard]) for finished in (turn_model.finished(pcm), None))
            yield Pause((last + 1) * FRAME_MS, length_ms, *found)


def fit(turns):
    """Logistic regression, by Newton's method. The end of a turn to which no reply was due is neither kind."""
    pauses = [
        pause
        for turn in turns
        for pause in turn["pauses"]
        if pause.length_ms < math.inf or (turn["true_end"] and pause.at_ms > 1000 * turn["speech_end_s"] - MISSED_MS)
    ]
    rows = np.array([[pause.found.get(name, 0) for name in WEIGHTS] for pause in pauses], float)
    went_on = np.array([pause.length_ms < math.inf for pause in pauses])
    weights, ridge = np.zeros(len(WEIGHTS)), RIDGE * np.diag([name != "base" for name in WEIGHTS])
    for _ in range(20):
        chances = 1 / (1 + np.exp(-rows @ weights))
        curvature = rows.T * (chances * (1 - chances)) @ rows + ridge
        weights -= np.linalg.solve(curvature, rows.T @ (chances - went_on) + ridge @ weights)
    return dict(zip(WEIGHTS, weights.round(2).tolist(), strict=True))


def score(turns, wait_ms):
    """The turns that are cut, and the mean delay at the true ends of the rest."""
    delays = []
    for turn in turns:
        waits = [(pause, FRAME_MS * math.ceil(wait_ms(turn, pause) / FRAME_MS)) for pause in turn["pauses"]]
        ended_ms = next(pause.at_ms + wait for pause, wait in waits if pause.length_ms >= wait)
        delays.append((ended_ms - 1000 * turn["speech_end_s"], turn["true_end"]))
    return sum(ms < 0 for ms, _ in delays), round(statistics.mean(ms for ms, due in delays if due and ms >= 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("turn_model", type=Path, help="Smart Turn's ONNX file")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves")
    arguments = parser.parse_args()
    parts = SileroDetector(), load(WHISPER), SmartTurn(arguments.turn_model)
    turns = [turn for folder in arguments.folders for turn in read_turns(folder)]
    for turn in turns:
        turn.setdefault("speaker", turn["file"].partition("_")[0])
        turn["pauses"] = list(pauses_in(turn, *parts))
    print("WEIGHTS =", fit(turns))
    speakers = {turn["speaker"] for turn in turns}
    others = {speaker: fit([turn for turn in turns if turn["speaker"] != speaker]) for speaker in speakers}

    def fitted(field, even_odds_ms):
        return lambda turn, pause: max(
            SHORTEST_MS, silence_needed_ms(getattr(pause, field), others[turn["speaker"]], even_odds_ms)
        )

    print(f"Of {len(turns)} turns by {len(speakers)} speakers: the turns that are cut, and the mean delay in ms")
    curves = {"Silence alone": [score(turns, lambda *_, ms=ms: ms) for ms in range(SHORTEST_MS, 1761, 160)]}
    for label, field in (("Words", "without_sound"), ("Words and the turn model", "found")):
        curves[label] = [score(turns, fitted(field, ms)) for ms in range(600, 1701, 100)]
        print(f"{label}, at the default:", score(turns, fitted(field, EVEN_ODDS_MS)))
    for label, points in curves.items():
        print(f"{label}:", *points)
    if arguments.plot:
        series = {label: [(ms, cuts) for cuts, ms in points] for label, points in curves.items()}
        axes = "Mean delay after the caller has finished, ms", f"Turns that are cut short, of {len(turns)}"
        plot.lines(arguments.plot, series, *axes, "Ending turns: nearer the corner is better")


if __name__ == "__main__":
    main()
