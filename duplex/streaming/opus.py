"""Opus, mono at the model's rate, for either end of a call: as a live Ogg stream (RFC 7845), or as bare packets."""

import secrets
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.ogg import OggReader, Packet, write_page
from duplex.streaming.pcm import from_int16
from duplex.streaming.resample import SteadyResampler, import_av

OPUS_RATE = 48_000  # what granule positions count, and what FFmpeg decodes to
PACKET_SAMPLES = SAMPLE_RATE // 50
PAGE_PACKETS = 4  # one 80 ms frame
BIT_RATE = 32_000
VENDOR = b"duplex"
TAGS = b"OpusTags" + struct.pack("<I", len(VENDOR)) + VENDOR + struct.pack("<I", 0)
GAIN_AT, MAPPING_AT = 16, 18  # in OpusHead. The gain is in 1/256 dB, and the mapping is 0 for mono and stereo
SETTLING_PACKETS = 25  # of silence, after which nothing is left of the sound before it


def _open_encoder(**options: str) -> Any:
    codec = import_av().CodecContext.create("libopus", "w")
    codec.sample_rate, codec.layout, codec.format, codec.bit_rate = SAMPLE_RATE, "mono", "flt", BIT_RATE
    codec.options = {"frame_duration": "20", "application": "audio", **options}
    codec.open()
    return codec


def _packets(encoder: Any, pcm: Pcm) -> list[bytes]:
    frame = import_av().AudioFrame.from_ndarray(np.ascontiguousarray(pcm)[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    return [bytes(packet) for packet in encoder.encode(frame)]


class PacketEncoder:
    """20 ms in, one packet out."""

    def __init__(self) -> None:
        self._codec = _open_encoder(compression_level="5")
        self._last, self._silent = b"", 0

    def encode(self, pcm: Pcm) -> bytes:
        self._silent = 0 if pcm.any() else self._silent + 1
        if self._silent <= SETTLING_PACKETS:  # most of a call is silence, and its packets can all be the same
            (self._last,) = _packets(self._codec, pcm)
        return self._last


class PacketDecoder:
    def __init__(self) -> None:
        self._av = import_av()
        self._codec = self._av.CodecContext.create("libopus", "r")
        self._codec.layout = "mono"  # libopus mixes stereo down
        self._resampler = SteadyResampler(OPUS_RATE, SAMPLE_RATE)
        self._header, self._samples = 0, 0  # of the last packet

    def decode(self, data: bytes) -> Pcm | None:
        """The packet's whole duration, or None if it is not Opus."""
        try:
            (frame,) = self._codec.decode(self._av.Packet(data))
        except (self._av.FFmpegError, ValueError):
            return None
        pcm = self._resampler.push(from_int16(frame.to_ndarray()[0]))
        self._header, self._samples = data[0], len(pcm)
        return pcm

    def conceal(self) -> Pcm:
        """Sound for a lost packet, as long as the last. Opus makes it up for a frame with no bytes (RFC 6716)."""
        samples, frames = self._samples, [np.zeros(0, np.float32)]
        while sum(map(len, frames)) < samples and (frame := self.decode(bytes([self._header & 0xFC]))) is not None:
            frames.append(frame)
        self._samples = samples
        return np.concatenate(frames)


class OpusEncoder:
    def __init__(self) -> None:
        self._codec = _open_encoder()
        self._serial = secrets.randbits(32)
        self._pages = self._granule = 0

    def push(self, pcm: Pcm) -> bytes:
        """Whole pages for every 20 ms that is complete. The first call's begin with the stream's two headers."""
        pages = [] if self._pages else [self._page([bytes(self._codec.extradata)]), self._page([TAGS])]
        if len(pcm):
            packets = _packets(self._codec, pcm)
            for start in range(0, len(packets), PAGE_PACKETS):
                batch = packets[start : start + PAGE_PACKETS]
                self._granule += len(batch) * PACKET_SAMPLES * OPUS_RATE // SAMPLE_RATE
                pages.append(self._page(batch))
        return b"".join(pages)

    def _page(self, packets: list[bytes]) -> bytes:
        self._pages += 1
        return write_page(packets, self._serial, self._pages - 1, self._granule)


class OpusDecoder:
    """Every packet gives its whole duration at once, so 80 ms in is a frame out, about 7 ms late.

    The header's pre-skip is not dropped. That would leave each frame waiting for the next packet, and
    live encoders claim 80 ms whatever their delay is.
    """

    def __init__(self) -> None:
        self._reader, self._decoder = OggReader(), PacketDecoder()
        self._is_opus = True  # a stream whose headers were lost can still be decoded
        self._gain = np.float32(1)

    def push(self, data: bytes) -> Iterator[Pcm | DuplexError]:
        """Takes bytes split anywhere. Gives each packet's samples, or an error where something was skipped.

        Decoding happens as you iterate, since a few kilobytes can hold minutes of audio.
        """
        decoded = (self._decode(item) if isinstance(item, Packet) else item for item in self._reader.push(data))
        return (item for item in decoded if item is not None)

    def _decode(self, packet: Packet) -> Pcm | DuplexError | None:
        data = packet.data
        if packet.first:
            self._is_opus = data.startswith(b"OpusHead") and data[MAPPING_AT : MAPPING_AT + 1] == b"\0"
            decibels = int.from_bytes(data[GAIN_AT:MAPPING_AT], "little", signed=True) / 256
            self._gain = np.float32(10 ** (decibels / 20))
            return None if self._is_opus else DuplexError("invalid_audio", "The Ogg stream is not mono or stereo Opus.")
        if not self._is_opus or data.startswith(b"OpusTags"):
            return None
        pcm = self._decoder.decode(data)
        return (
            DuplexError("invalid_audio", "Skipped a packet that is not valid Opus.")
            if pcm is None
            else pcm * self._gain
        )
