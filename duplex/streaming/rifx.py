"""The header of a big-endian WAV file, as `sox -B` writes. FFmpeg reads its samples as little-endian: noise."""

import struct
from typing import BinaryIO, NamedTuple

EXTENSIBLE = 0xFFFE
MAX_CHUNKS = 64
FORMATS = {  # FFmpeg's names for raw samples, by a WAV file's tag and bits
    (1, 8): "u8",
    (1, 16): "s16be",
    (1, 24): "s24be",
    (1, 32): "s32be",
    (3, 32): "f32be",
    (3, 64): "f64be",
    (6, 8): "alaw",
    (7, 8): "mulaw",
}


class RawAudio(NamedTuple):
    format: str
    options: dict[str, str]  # for FFmpeg
    samples: float  # other chunks may follow them


def read_rifx(file: BinaryIO) -> RawAudio | None:
    """None for any other kind of file. It leaves `file` at its start, and raises ValueError for a bad header."""
    header, fmt = file.read(12), b""
    try:
        if not header.startswith(b"RIFX"):
            return None
        for _ in range(MAX_CHUNKS):
            name, size = struct.unpack(">4sI", file.read(8))
            start = file.tell()
            if name == b"data":
                return _described(fmt, start, size)
            if name == b"fmt ":
                fmt = file.read(min(size, 40))
            file.seek(start + size + size % 2)
        raise ValueError("no data chunk")
    except (struct.error, KeyError, ZeroDivisionError) as error:
        raise ValueError(error) from None
    finally:
        file.seek(0)


def _described(fmt: bytes, start: int, size: int) -> RawAudio:
    tag, channels, rate, bits = struct.unpack_from(">HHI6xH", fmt)
    if tag == EXTENSIBLE:  # its GUID begins with the tag, which writers put in 16 bits or in 32
        tag = max(struct.unpack_from(">HH", fmt, 24))
    kind = FORMATS[tag, bits]
    options = {"sample_rate": str(rate), "ch_layout": f"{channels}C", "skip_initial_bytes": str(start)}
    return RawAudio(kind, options | {"format_whitelist": kind}, size // (channels * bits // 8) or float("inf"))
