"""Audio and text files as people save them."""

import io
import subprocess
import tarfile
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import soundfile
import torch

from duplex import DuplexError
from duplex.models.personaplex.voices import Voices, find_voices, read_clip, read_pt_voice
from duplex.streaming import g711
from duplex.streaming.files import AudioFile
from duplex.streaming.ogg import OggReader, write_page
from duplex.streaming.opus import OpusDecoder, OpusEncoder
from duplex.streaming.resample import Resampler
from duplex.system.textfile import read_text
from tests.support.audio import require_program, silence, tone

CLEAN = tone(1, hertz=440)


def ffmpeg(data, *arguments, source=("-f", "f32le", "-ar", "24000")):
    command = [require_program("ffmpeg"), "-v", "error", *source, "-i", "-", *map(str, arguments)]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def assert_is_clean(pcm, tolerance=0.01):
    assert len(pcm) == pytest.approx(len(CLEAN), abs=1200)  # lossy formats pad
    np.testing.assert_allclose(pcm[2400:21_600], CLEAN[2400:21_600], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            (f"{codec}.wav", f"-c:a pcm_{codec}")
            for codec in ("u8", "s16le", "s24le", "s32le", "f32le", "f64le", "mulaw")
        ),
        ("8k.wav", "-ar 8000"),
        ("stereo at 44.1 kHz.flac", "-ar 44100 -af pan=stereo|c0=c0|c1=c0"),
        ("right side only.wav", "-af pan=stereo|c1=c0"),
        ("Zoë's CALL.MP3", "-f mp3 -b:a 128k"),
        ("vorbis.ogg", "-c:a libvorbis -q:a 8"),
        ("opus.ogg", "-c:a libopus"),
        ("memo.m4a", "-c:a aac -ar 48000 -b:a 160k"),
        ("browser.webm", "-c:a libopus -ar 48000"),
        ("flac under another name.wav", "-f flac"),
    ],
)
def test_each_format_gives_the_same_samples(tmp_path, name, arguments):
    ffmpeg(CLEAN.tobytes(), *arguments.split(), tmp_path / name)
    assert_is_clean(AudioFile(tmp_path / name).read(), 0.02)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"])
@pytest.mark.parametrize("kind", ["WAV", "WAVEX"])
def test_a_big_endian_wav_gives_the_same_samples_as_a_little_endian_one(kind, subtype):
    def saved(endian):
        file = io.BytesIO()
        soundfile.write(file, np.stack([CLEAN, CLEAN / 2], 1), 16_000, subtype, endian, "WAV")
        return file.getvalue()

    big = saved("BIG") + b"LIST\0\0\0\4INFO"
    if kind == "WAVEX":  # as sox writes more than 16 bits
        end = 20 + int.from_bytes(big[16:20])
        extension = b"\0\x16" + big[34:36] + bytes(4) + big[20:22] + bytes.fromhex("000000001000800000aa00389b71")
        big = big[:16] + (40).to_bytes(4) + b"\xff\xfe" + big[22:36] + extension + big[end:]
    assert big.startswith(b"RIFX")
    np.testing.assert_array_equal(AudioFile(big).read(), AudioFile(saved("LITTLE")).read())
    with pytest.raises(DuplexError, match="Cannot decode"):
        AudioFile(big[:30]).read()


@pytest.mark.parametrize("decibels", [-6, 6])
def test_opus_output_gain_is_applied_to_a_live_stream_and_to_a_file(decibels):
    plain = OpusEncoder().push(CLEAN)
    head = next(OggReader().push(plain)).data
    serial = int.from_bytes(plain[14:18], "little")
    page = write_page([head[:16] + (decibels * 256).to_bytes(2, "little", signed=True) + head[18:]], serial, 0, 0)
    for decode in (lambda data: np.concatenate(list(OpusDecoder().push(data))), lambda data: AudioFile(data).read()):
        ratio = decode(page + plain[len(page) :]).std() / decode(plain).std()
        assert ratio == pytest.approx(10 ** (decibels / 20), rel=0.01)


def test_a_clip_that_claims_an_absurd_rate_is_refused_before_it_is_resampled(monkeypatch):
    file = io.BytesIO()
    soundfile.write(file, CLEAN, 100_000_007, format="WAV")
    monkeypatch.setattr("duplex.streaming.files.Resampler", None)
    with pytest.raises(DuplexError, match="claims 100000007 Hz") as caught:
        read_clip(file.getvalue())
    assert caught.value.code == "invalid_voice"


@pytest.mark.parametrize(("entries", "pickled"), [(1000, 10), (1, 2**20)])
def test_a_pt_voice_that_would_take_long_to_read_is_not_opened(entries, pickled, monkeypatch):
    file, opened = io.BytesIO(), []
    with zipfile.ZipFile(file, "w") as archive:
        for index in range(entries):
            archive.writestr(f"voice/data/{index}", b"")
        archive.writestr("voice/data.pkl", b"N" * pickled)
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: opened.append(1))
    with pytest.raises(DuplexError, match="not a PersonaPlex"):
        read_pt_voice(file.getvalue(), None)
    assert not opened


def test_a_long_clip_holds_up_neither_a_named_voice_nor_another_clip_and_is_made_once():
    def clip(seconds):
        soundfile.write(file := io.BytesIO(), tone(seconds), 24_000, format="WAV")
        return file.getvalue()

    def encode(pcm):
        encoded.append(len(pcm) // 1920)
        if len(pcm) > 48_000:
            began.set()
            assert others_done.wait(20)
        return np.zeros((len(pcm) // 1920, 8), np.int64)

    encoded, began, others_done = [], threading.Event(), threading.Event()
    voices = Voices({"own.wav": lambda: clip(0.8)}, None, encode)
    with ThreadPoolExecutor(2) as pool:
        long = [pool.submit(voices.get, clip(4)) for _ in range(2)]
        assert began.wait(20)
        voices.get("own"), voices.get(clip(1.6))
        others_done.set()
    assert long[0].result() is long[1].result() and encoded == [50, 10, 20]


@pytest.mark.parametrize("size", [b"\0\0\0\0", b"\xff\xff\xff\xff"])
def test_a_wav_whose_header_was_never_finished(size):
    file = io.BytesIO()
    soundfile.write(file, CLEAN, 24_000, format="WAV")
    data = file.getvalue()
    assert_is_clean(AudioFile(data[:4] + size + data[8:40] + size + data[44:]).read())


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is not WAV"),
        (b"words " * 99, "is not WAV"),
        (b"ffconcat version 1.0\nfile other.wav\n", "is not WAV"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_not_audio_is_named(tmp_path, content, said):
    soundfile.write(tmp_path / "other.wav", CLEAN, 24_000)
    if content is not None:
        (tmp_path / "in.wav").write_bytes(content)
    with pytest.raises(DuplexError, match=rf"in\.wav.*{said}"):
        AudioFile(tmp_path / "in.wav").read()


def test_a_long_recording_is_streamed(tmp_path):
    soundfile.write(tmp_path / "long.flac", silence(600), 24_000)
    tracemalloc.start()
    samples = sum(map(len, AudioFile(tmp_path / "long.flac").chunks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert samples == 600 * 24_000 and peak < samples / 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_in_any_editors_encoding(tmp_path, encoding, ending):
    (tmp_path / "prompt").write_bytes(f"Café{ending}第二行".encode(encoding))
    assert read_text(tmp_path / "prompt") == "Café\n第二行"


@pytest.mark.parametrize("text", ["¡Hola!\n", "é", "Sí", "你好"])
def test_a_short_text_is_not_taken_for_utf_16(tmp_path, text):
    (tmp_path / "prompt").write_bytes(text.encode())
    assert read_text(tmp_path / "prompt") == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("Café au lait", "cp1252"), ("こんにちは\r\n", "shift_jis"), ("はい", "shift_jis")]
)
def test_text_in_a_legacy_encoding_is_refused_and_not_guessed_at(tmp_path, text, encoding):
    (tmp_path / "prompt").write_bytes(text.encode(encoding))
    with pytest.raises(DuplexError, match="Save it as UTF-8"):
        read_text(tmp_path / "prompt")


@pytest.mark.parametrize(("law", "name"), [("pcmu", "mulaw"), ("pcma", "alaw")])
def test_g711_has_ffmpegs_levels(law, name):
    codes = bytes(range(256))
    levels = np.frombuffer(ffmpeg(codes, "-f", "f32le", "-", source=("-f", name, "-ar", "8000")), np.float32)
    np.testing.assert_array_equal(g711.decode(codes, law), levels)
    np.testing.assert_array_equal(g711.decode(g711.encode(levels, law), law), levels)


def test_a_voice_file_cannot_run_code(tiny, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"embeddings": Payload(), "cache": 0}, file := io.BytesIO())
    with pytest.raises(DuplexError, match="not a PersonaPlex"):
        tiny.prepare(None, file.getvalue())
    assert not (tmp_path / "ran").exists()


def test_a_voice_archive_writes_nothing_and_follows_no_link(tmp_path):
    (tmp_path / "in").mkdir()
    with tarfile.open(tmp_path / "in" / "voices.tgz", "w:gz") as archive:
        link, escape = tarfile.TarInfo("link.pt"), tarfile.TarInfo("../escape.pt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret")
        archive.addfile(link)
        archive.addfile(escape, io.BytesIO())
    assert list(find_voices(tmp_path / "in" / "voices.tgz")) == ["escape.pt"]
    assert {path.name for path in tmp_path.rglob("*")} == {"in", "voices.tgz"}


@pytest.mark.parametrize(("pcm", "said"), [(silence(2), "silent"), (tone(0.2), "under half"), (tone(41), "Only 40 s")])
def test_a_clip_that_cannot_be_a_voice_says_why(tiny, pcm, said):
    soundfile.write(file := io.BytesIO(), pcm, 24_000, format="WAV")
    with pytest.raises(DuplexError, match=said):
        tiny.prepare(None, file.getvalue())


def test_resampling_starts_no_thread():
    before, resamplers = psutil.Process().num_threads(), [Resampler(8000, 24_000) for _ in range(20)]
    assert all(len(each.push(np.zeros(800, np.float32))) for each in resamplers)
    assert psutil.Process().num_threads() < before + len(resamplers)
