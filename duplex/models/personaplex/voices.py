"""Voices: a model's named ones, .pt files, and audio clips. Every file here is treated as untrusted."""

import hashlib
import io
import logging
import tarfile
import threading
import warnings
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE, Pcm, Tokens
from duplex.models.personaplex.geometry import Geometry
from duplex.options.session import MAX_VOICE_BYTES
from duplex.prefill.columns import CARD, DELAYED, STREAMS, TEXT
from duplex.prefill.persona import Voice, quiet_frames, voice_from_codes
from duplex.streaming.files import AUDIO_SUFFIXES, AudioFile
from duplex.system.hub import damaged_file
from duplex.system.share import pause_thread

MAX_CLIP_SECONDS = 40
LOUDNESS_LUFS = -24
MAX_ARCHIVE_BYTES = 256 * 2**20
MAX_ARCHIVE_ENTRIES = 4096
CACHED_VOICES = 32
MAX_IN_THE_MAKING = 16  # each holds its samples and a codec's state
MAX_PT_ENTRIES, MAX_PICKLE_BYTES = 256, 2**14  # Python code reads both. A real voice has under 10, and 400
SUFFIXES = (".pt", *AUDIO_SUFFIXES)  # where two files share a name, the earlier suffix wins

_measuring = threading.Lock()  # measuring loudness cannot be paused, so clips do it in turn, and rest between

Loader = Callable[[], bytes | Voice]


class VoiceCache:
    """The latest voices. Several can be in the making, so that a short clip does not wait for long ones."""

    def __init__(self) -> None:
        self._voices: OrderedDict[str, Voice] = OrderedDict()
        self._makers: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock, self._room = threading.Lock(), threading.Semaphore(MAX_IN_THE_MAKING)

    def get(self, key: str, make: Callable[[], Voice]) -> Voice:
        with self._lock:
            maker = self._makers.setdefault(key, threading.Lock())
        with maker:  # whoever else wants this voice waits for it
            if (voice := self._voices.get(key)) is None:
                with self._room:
                    voice = make()
            with self._lock:
                self._voices[key] = voice
                self._voices.move_to_end(key)
                if len(self._voices) > CACHED_VOICES:
                    self._voices.popitem(last=False)
        return voice


class Voices:
    """Safe on any thread. Callers' files neither hold up the model's own voices nor push them out of the cache."""

    def __init__(self, named: dict[str, Loader], geometry: Geometry, encode: Callable[[Pcm], Tokens]) -> None:
        self._named, self._geometry, self._encode = named, geometry, encode
        self.names = tuple(sorted({PurePosixPath(name).stem for name in named}))
        self._own, self._uploaded = VoiceCache(), VoiceCache()

    def get(self, voice: str | bytes) -> Voice:
        if isinstance(voice, bytes):
            return self._uploaded.get(hashlib.sha256(voice).hexdigest(), lambda: self._make(voice))
        name = self._file_name(voice)
        return self._own.get(name, lambda: self._make(self._named[name]()))

    def _file_name(self, voice: str) -> str:
        by_lower = {name.lower(): name for name in self._named}
        for suffix in ("", *SUFFIXES):
            if (voice + suffix).lower() in by_lower:
                return by_lower[(voice + suffix).lower()]
        raise DuplexError(
            "unknown_voice",
            f"Unknown voice {voice[:60]!r}. Use one of this model's ({', '.join(self.names) or 'it has none'}), "
            "or give a clip as a pathlib.Path.",
        )

    def _make(self, source: bytes | Voice) -> Voice:
        if isinstance(source, Voice):
            return source
        if source.startswith(b"PK\x03\x04"):
            return read_pt_voice(source, self._geometry)
        return voice_from_codes(self._encode(read_clip(source)))


def find_voices(path: Path) -> dict[str, Loader]:
    """The voice files in a folder or a tar archive."""
    found = _folder_voices(path) if path.is_dir() else _archive_voices(path)
    if not found:
        logging.getLogger("duplex").warning("%s holds no voices: it has no %s file.", path, ", ".join(SUFFIXES))
    return found


def _folder_voices(path: Path) -> dict[str, Loader]:
    return {file.name: file.read_bytes for file in path.iterdir() if file.suffix.lower() in SUFFIXES}


def _archive_voices(path: Path) -> dict[str, Loader]:
    """The archive is read into memory and never unpacked."""
    found: dict[str, Loader] = {}
    total = 0
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                total += member.size
                if total > MAX_ARCHIVE_BYTES or count >= MAX_ARCHIVE_ENTRIES:
                    raise DuplexError("invalid_voice", f"{path} is too large. Unpack it and name the folder instead.")
                name = PurePosixPath(member.name)
                wanted = member.isfile() and name.suffix.lower() in SUFFIXES and not name.name.startswith(".")
                if wanted and (file := archive.extractfile(member)):
                    found[name.name] = partial(bytes, file.read())
    except (tarfile.TarError, OSError, EOFError, zlib.error):
        raise damaged_file(path, "is not a folder or a whole tar archive of voices", "invalid_voice") from None
    return found


def read_pt_voice(data: bytes, geometry: Geometry) -> Voice:
    """NVIDIA's format: the embedded columns 0..N-1, and a ring of four columns that holds N and part of N+1."""
    try:
        _check_sizes(data)
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        embeddings, ring = saved["embeddings"], saved["cache"]
    except Exception:  # unpickling junk can raise anything
        raise DuplexError("invalid_voice", "The voice file is not a PersonaPlex .pt voice, or is damaged.") from None

    dim = geometry.temporal.dim
    plain = all(type(t) is Tensor and t.layout == torch.strided and t.is_cpu for t in (embeddings, ring))
    if not plain or embeddings.shape[1:] != (1, 1, dim) or ring.shape != (1, STREAMS, 4) or ring.dtype != torch.int64:
        raise DuplexError("invalid_voice", f"The .pt voice was not made for this model, whose width is {dim}.")
    count = len(embeddings)
    if not 0 < count <= geometry.temporal.context or not embeddings.is_floating_point():
        raise DuplexError("invalid_voice", "The .pt voice is empty, or longer than the model's window.")

    column, following = ring[0, :, count % 4].numpy(), ring[0, :, (count + 1) % 4].numpy()
    frames = quiet_frames(count + 1)
    frames[-2, DELAYED] = column[DELAYED]
    frames[-1] = np.where(DELAYED, following, column)
    embeddings = embeddings.detach()[:, 0, 0].float().contiguous()
    in_range = frames.min() >= 0 and frames[:, 1:].max() < CARD and frames[:, TEXT].max() < geometry.text_card
    if not in_range or not embeddings.abs().max() < 1e4:
        raise DuplexError("invalid_voice", "The .pt voice holds values that the model cannot have written.")
    return Voice(frames, embeddings, hashlib.sha256(embeddings.numpy().tobytes()).digest())


def _check_sizes(data: bytes) -> None:
    if data.count(b"PK\x01\x02") > MAX_PT_ENTRIES:
        raise ValueError("too many entries")
    entries = zipfile.ZipFile(io.BytesIO(data)).infolist()
    pickled = sum(entry.file_size for entry in entries if entry.filename.lower().endswith(".pkl"))
    if pickled > MAX_PICKLE_BYTES or sum(entry.file_size for entry in entries) > 2 * MAX_VOICE_BYTES:
        raise ValueError("unpacks to too much")


def read_clip(data: bytes) -> Pcm:
    """A clip at the loudness that the model was trained on, padded to whole frames."""
    try:
        pcm = AudioFile(data, "the voice clip").read(MAX_CLIP_SECONDS)
    except DuplexError as error:
        raise DuplexError("invalid_voice", error.message) from None
    with _measuring:
        pcm = pcm * np.float32(loudness_gain(pcm))
        pause_thread()
    return np.pad(pcm, (0, -len(pcm) % FRAME_SAMPLES))


def loudness_gain(pcm: Pcm) -> float:
    import pyloudnorm

    if len(pcm) < SAMPLE_RATE // 2:
        raise DuplexError("invalid_voice", "The voice clip is under half a second. Use 4 to 10 seconds of speech.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loudness = pyloudnorm.Meter(SAMPLE_RATE).integrated_loudness(pcm)
    if not np.isfinite(loudness):
        raise DuplexError("invalid_voice", "The voice clip is silent. Use 4 to 10 seconds of speech.")
    return float(10 ** ((LOUDNESS_LUFS - loudness) / 20))
