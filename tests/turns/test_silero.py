"""Our graph for Silero's weights, and the detector around it."""

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

from duplex.runtime.silero import SileroDetector
from duplex.runtime.silero_network import CHUNK, STATE, WINDOW, Network, package_file, resampling_filter
from tests.support.audio import joined, silence, speech
from tests.support.parrot import spoken


def at_16_khz(windows):
    return (sliding_window_view(windows, 72, axis=1)[:, ::48] @ resampling_filter()).reshape(len(windows), -1)


def published_scores(windows):
    session = onnxruntime.InferenceSession(package_file("silero_vad_16k_op15.onnx"))
    state, scores = np.zeros((2, 1, STATE), np.float32), []
    for chunk in at_16_khz(windows):
        score, state = session.run(None, {"input": chunk[None], "state": state, "sr": np.array(16_000)})
        scores.append(score.item())
    return scores


def test_the_network_scores_as_the_published_graph_does_however_calls_are_batched():
    rng, network = np.random.default_rng(0), Network()
    clips = [joined(silence(0.2), speech(text), silence(4))[:96_000] for text in ("Good day to you", "Yes", "No, wait")]
    windows = [sliding_window_view(c + rng.normal(0, 0.003, len(c)).astype("f4"), WINDOW)[::CHUNK] for c in clips]
    states, found = np.zeros((3, 2, STATE), np.float32), [[], [], []]
    for _ in range(40):
        lengths = rng.integers(2, 4, 3).tolist()
        batch = [own[len(done) :][:length] for own, done, length in zip(windows, found, lengths, strict=True)]
        scores, states = network.score(np.concatenate(batch), lengths, states)
        found = [done + new for done, new in zip(found, scores, strict=True)]
    for own, scores in zip(windows, found, strict=True):
        assert min(scores) < 0.05 and max(scores) > 0.9
        np.testing.assert_allclose(scores, published_scores(own[: len(scores)]), atol=1e-4)


def test_resampling_keeps_speech_and_stops_what_would_alias():
    def gain(hz):
        window = np.sin(2 * np.pi * hz * np.arange(WINDOW) / 24_000).astype(np.float32)
        return at_16_khz(window[None]).std() / window.std()

    assert all(abs(gain(hz) - 1) < 0.02 for hz in (250, 1000, 5000))
    assert gain(10_500) < 0.02


def test_silero_gives_each_stream_the_same_verdicts_alone_and_in_a_batch():
    detector = SileroDetector()
    clips = [joined(silence(0.3 * i), speech(text), silence(3))[:57600] for i, text in enumerate(["Good day", "Yes"])]
    clips.append(np.random.default_rng(0).normal(0, 0.05, 57600).astype(np.float32))
    frames = np.stack(clips).reshape(3, -1, 1920).swapaxes(0, 1)
    streams = [detector.open() for _ in clips]
    together = np.array([detector.detect(streams, list(row)) for row in frames])
    for i in range(3):
        stream = detector.open()
        assert [detector.detect([stream], [row[i]])[0] for row in frames] == together[:, i].tolist()
    assert together[:, 0].sum() > 300
    assert together[:, 2].sum() == 0  # loud noise is not speech


def test_on_a_line_that_is_gated_between_turns_the_last_is_heard_as_well_as_the_first():
    detector = SileroDetector()

    def speech_ms(stream, digits):
        frames = spoken(digits, then=5)[: 64 * 1920].reshape(-1, 1920)
        return sum(detector.detect([stream], [frame])[0] for frame in frames)

    stream = detector.open()
    for digits in ("3856", "925", "6538", "41", "8807") * 2:
        assert speech_ms(stream, digits) > 0.9 * speech_ms(detector.open(), digits) > 500
