"""`Engine.score` and `duplex score`."""

import asyncio
import json

import numpy as np
import pytest
import soundfile
import torch

from duplex import DuplexError
from duplex.frames import Said
from duplex.models.personaplex.stepper import Stepper
from duplex.models.personaplex.text import text_stream
from duplex.prefill.columns import EPAD, PAD
from duplex_clients.cli.main import main
from tests.support.checkpoints import CONFORMING, DATA, PROMPT, TINY, USER, USER_FRAMES, load, write_moshi
from tests.support.conversation import converse, loaded, of_type, opened, running
from tests.support.scripted import ScriptedModel

PERSONA = {"prompt": PROMPT, "voice": "alto"}
AGENT = TINY["free_pcm"][: len(USER)]


def stepped(model, count, **options):
    """A sampled conversation's frames, and the log-probability that stepping gave each of the agent's tokens."""
    stepper, frames, chosen = Stepper(model), [], []
    call = opened(stepper, greedy=False, seed=1, mode="duplex", **options)
    stepper.prefill([call])
    opening = [None] if len(call.stream.persona.frames) else [USER_FRAMES[0]]
    for pcm in [*opening, *(USER_FRAMES * 3)[:count]]:
        stepper.step([call], [pcm])
        frames.append(call.stream.tape.previous)
        streams = zip(model.runner.logits, call.stream.tape.column(), strict=False)
        chosen.append([float(logits[0].log_softmax(-1).numpy()[token % logits.shape[1]]) for logits, token in streams])
    chosen = np.array(chosen)
    return np.array(frames[1:]), np.hstack([chosen[:-1, :2], chosen[1:, 2:]])


async def score_frames(engine, frames, **options):
    scores = await engine.score(frames[:, 9:].tolist(), frames[:, 1:9].tolist(), text=frames[:, 0], **options)
    return np.column_stack([scores.text, scores.audio]), scores.reused_frames


def assert_same(scored, wanted):
    """Stepping saw the frame after the last, which that one's later codes depend on."""
    np.testing.assert_allclose(scored[:-1], wanted[:-1], atol=2e-4)
    np.testing.assert_allclose(scored[-1, :2], wanted[-1, :2], atol=2e-4)


@pytest.mark.parametrize("kind", ["plain", "adapter", "moshi", "past the window", "sliding", "invariant"])
async def test_scores_equal_stepping(kind, request, window_folder, tiny_folder, tmp_path):
    options = {"prompt": None, "voice": None} if kind == "moshi" else PERSONA
    if kind in ("plain", "adapter"):
        model = request.getfixturevalue("tuned" if kind == "adapter" else "tiny")
        options = options | {"lora": "clinic" if kind == "adapter" else None}
    elif kind == "moshi":
        model = load(write_moshi(tmp_path / "moshi"))
    elif kind == "invariant":
        model = load(tiny_folder, batch_invariant=True, max_sessions=2)
    else:
        model, options = (
            load(window_folder(96), window="sliding" if kind == "sliding" else "pinned"),
            {"prompt": "Hi", "voice": None},
        )
    frames, wanted = stepped(model, 120 if model.capacity.context == 96 else 24, **options)
    async with running(model) as engine:
        assert_same((await score_frames(engine, frames, **options))[0], wanted)


async def test_candidates_reuse_an_opening_and_score_as_they_would_alone(tuned):
    first = np.random.default_rng(0).integers(4, 200, (90, 17))
    second = np.vstack([first[:60], first[:30]])
    async with running(tuned) as engine:
        alone, reused = await score_frames(engine, second, **PERSONA)
        assert reused == 0
    async with running(tuned) as engine:
        await score_frames(engine, first, **PERSONA)
        after, reused = await score_frames(engine, second, **PERSONA)
        assert 60 - 17 <= reused < 60
        for other in ({"lora": "clinic"}, {"prompt": PROMPT + "!"}, {"voice": DATA / "user.wav"}):
            different, reused = await score_frames(engine, second, **PERSONA | other)
            assert reused == 0 and not np.allclose(different, alone, atol=1e-3)
    np.testing.assert_allclose(after, alone, atol=2e-4)


async def test_samples_files_and_codes_of_one_conversation_agree(tiny, tmp_path):
    soundfile.write(tmp_path / "both.wav", np.stack([AGENT, USER], 1), 24_000, "FLOAT")
    soundfile.write(tmp_path / "swapped.wav", np.stack([USER, AGENT], 1), 24_000, "FLOAT")
    soundfile.write(tmp_path / "agent.wav", AGENT, 24_000, "FLOAT")
    reports = []
    async with running(tiny) as engine:
        wanted = await engine.score(USER, torch.tensor(AGENT), progress=reports.append)
        others = await asyncio.gather(
            engine.score(tmp_path / "both.wav"),
            engine.score(str(tmp_path / "swapped.wav"), agent_channel="right"),
            engine.score(TINY["user_codes"].tolist(), tmp_path / "agent.wav"),
        )
        reverse = await engine.score(AGENT, USER)
    assert wanted.text is None and wanted.audio.shape == (48, 8) and not np.allclose(reverse.audio, wanted.audio)
    assert len(reports) >= 3 and reports == sorted(reports) and reports[-1] == 1
    for each in others:
        np.testing.assert_allclose(each.audio, wanted.audio, atol=2e-4)


async def test_a_recorded_call_is_scored_with_its_persona_and_its_text(tiny, tmp_path):
    async with loaded(tiny, record=tmp_path) as engine:
        audio = of_type(await converse(engine.session(**CONFORMING, codes=True), USER), "audio")
    (record,) = tmp_path.glob("*.jsonl")
    sides, text = soundfile.read(record.with_suffix(".wav"), dtype="float32")[0].T, [each.codes.text for each in audio]
    record.write_bytes(record.read_bytes().replace(b"\n", b"\r\n") + b'{"at_ms": 4')  # as if the server was killed
    async with running(tiny) as engine:
        wanted = await engine.score(sides[0], sides[1][1920:], text=text[1:], **PERSONA)
        for path in (record, record.with_suffix(".wav")):
            np.testing.assert_allclose((await engine.score(path)).text, wanted.text, atol=2e-4)
        record.write_text(record.read_text().replace('"schema_version": 1', '"schema_version": 2'))
        with pytest.raises(DuplexError, match="later version"):
            await engine.score(record)


def test_words_are_announced_and_push_later_ones_back(tiny):
    hello, there = (tiny.tokenizer.encode(word) for word in ("Hello", "there"))
    stream = text_stream(tiny.tokenizer, [Said(3, "there", True), Said(2, "Hello", True)], 20, 1000).tolist()
    assert len(hello) > 1 and stream == [PAD, EPAD, *hello, *there, *[PAD] * (18 - len(hello + there))]


async def test_it_changes_nothing_for_a_call_beside_it_and_can_be_cancelled(tiny):
    noise = np.random.default_rng(0).integers(0, 2048, (20_000, 8)).tolist()
    async with running(tiny) as engine:
        began = asyncio.Event()
        scoring = asyncio.create_task(engine.score(noise, noise, progress=lambda done: began.set()))
        await began.wait()
        audio = of_type(await converse(engine.session(**CONFORMING, codes=True), USER[: 6 * 1920]), "audio")
        assert not scoring.done()
        scoring.cancel()
        await engine.score(USER, AGENT)
        waiting = asyncio.create_task(engine.score(noise, noise, progress=lambda done: began.set()))
        began.clear()
        await began.wait()
        assert len(engine.runtime.worker.core.scheduler.jobs) == 1
    np.testing.assert_array_equal([[each.codes.text, *each.codes.agent] for each in audio], TINY["free_tokens"][:7])
    with pytest.raises(DuplexError, match="has stopped"):
        await waiting


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((USER,), {}, "stereo file"),
        ((USER[:0], USER[:0]), {}, "no audio"),
        ((USER, USER * np.nan), {}, "finite"),
        ((USER, [[1] * 8]), {}, "Codes must have as many"),
        (([[2048] * 8], [[1] * 8]), {}, "from 0 to 2047"),
        ((USER, AGENT), {"text": "Hello"}, "pairs"),
        ((USER, AGENT), {"text": [(60, "late")]}, "after its audio has ended"),
        ((USER, AGENT), {"text": [10**6]}, "Text tokens"),
        ((USER, AGENT), {"agent_channel": "left"}, "only for one stereo file"),
        ((USER, AGENT), {"lora": "clinic"}, "no adapter"),
        ((USER, AGENT), {"rate": 5}, "from 8000"),
    ],
)
async def test_bad_input_is_named(tiny, arguments, options, message):
    async with running(tiny) as engine:
        with pytest.raises(DuplexError, match=message):
            await engine.score(*arguments, **options)


async def test_a_model_that_has_no_tokens_refuses():
    async with running(ScriptedModel()) as engine:
        with pytest.raises(DuplexError, match="needs PersonaPlex or Moshi"):
            await engine.score(USER, AGENT)


def test_the_command_compares_adapters_and_goes_on_after_a_bad_file(tiny_folder, adapters, tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    for name, samples in {"a": np.stack([AGENT, USER], 1), "b": np.stack([USER, AGENT], 1), "mono": USER}.items():
        soundfile.write(data / f"{name}.wav", samples, 24_000)
    words = [["Hello", [0.5, 0.9], "SPEAKER_MAIN"], ["no", [9, 10], "SPEAKER_OTHER"]]
    (data / "a.json").write_text(json.dumps({"alignments": words}), "utf-16")
    flags = [f"--model={tiny_folder}", f"--lora=clinic={adapters['clinic']}", f"--json={tmp_path / 'out.json'}"]
    assert main(["score", *map(str, sorted(data.iterdir())), *flags]) == 1
    out, err = capsys.readouterr()
    assert err.count("mono.wav is not stereo") == 1
    rows = [line.split() for line in out.splitlines()[1:]]
    assert [row[1:3] for row in rows] == [
        [name, frames] for frames in ("48", "48", "96") for name in ("none", "clinic")
    ]
    assert [row[3] == "unknown" for row in rows] == [False, False, True, True, False, False] and rows[0][4] != rows[1][
        4
    ]
    first = json.loads((tmp_path / "out.json").read_text())["results"][0]
    assert np.mean(first["text"]) == pytest.approx(float(rows[0][3]), abs=1e-3) and np.shape(first["audio"]) == (48, 8)
