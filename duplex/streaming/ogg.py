"""The Ogg container (RFC 3533), for one live stream. FFmpeg's demuxer blocks, and sphn's stays broken after junk."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from duplex.errors import DuplexError

CAPTURE = b"OggS\0"  # and the format's only version
HEADER = struct.Struct("<5sBqIIIB")  # capture, flags, granule, serial, sequence, checksum, segments
CHECKSUM_AT = 22
CONTINUED, FIRST = 1, 2
MAX_PACKET_BYTES = 2**16  # Opus needs 61,440 at most

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with every bit mirrored, and without its inversions."""
    blanked = page[:CHECKSUM_AT] + bytes(4) + page[CHECKSUM_AT + 4 :]
    crc = zlib.crc32(blanked.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big").translate(_MIRRORED)


def write_page(packets: Sequence[bytes], serial: int, sequence: int, granule: int) -> bytes:
    lacing = b"".join(b"\xff" * (len(packet) // 255) + bytes([len(packet) % 255]) for packet in packets)
    header = HEADER.pack(CAPTURE, 0 if sequence else FIRST, granule, serial, sequence, 0, len(lacing))
    page = header + lacing + b"".join(packets)
    return page[:CHECKSUM_AT] + checksum(page) + page[CHECKSUM_AT + 4 :]


class Packet(NamedTuple):
    data: bytes
    first: bool  # of a stream, which names its codec


class OggReader:
    """Takes bytes split anywhere. After damage it carries on from the next good page."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._in_junk = False
        self._expected: tuple[int, int] | None = None  # the next page's serial and sequence numbers
        self._packet: bytes | None = b""  # the part so far; None while passing over one that cannot be whole

    def push(self, data: bytes) -> Iterator[Packet | DuplexError]:
        """The packets that `data` completes, with an error wherever something was lost."""
        self._buffer += data
        return self._read()

    def _read(self) -> Iterator[Packet | DuplexError]:
        buffer = self._buffer
        while buffer:
            if not CAPTURE.startswith(buffer[: len(CAPTURE)]):
                reported, self._in_junk = self._in_junk, True
                self._skip_to_capture()
                if not reported:
                    yield DuplexError("invalid_audio", "Skipped bytes that are not Ogg. Audio must be Ogg Opus.")
                continue
            page = self._page_at(0)
            # A cut page can claim 64 KB, minutes of quiet audio. A good page inside it gives it away sooner.
            if page is None and not _is_intact(self._page_at(buffer.find(CAPTURE, 1))):
                return
            if page and _is_intact(page):
                self._in_junk = False
                del buffer[: len(page)]
                yield from self._packets(page)
            else:
                self._in_junk = True
                self._skip_to_capture()
                yield DuplexError("invalid_audio", "Skipped an Ogg page that was cut or damaged.")

    def _skip_to_capture(self) -> None:
        buffer = self._buffer
        start = buffer.find(CAPTURE, 1)
        if start < 0:  # keep what may be the beginning of one
            tail = range(max(1, len(buffer) - len(CAPTURE)), len(buffer) + 1)
            start = next(at for at in tail if CAPTURE.startswith(buffer[at:]))
        del buffer[:start]

    def _page_at(self, start: int) -> bytes | None:
        """None if it has not all arrived."""
        buffer, lacing = self._buffer, start + HEADER.size
        if start < 0 or len(buffer) < lacing:
            return None
        body = lacing + buffer[lacing - 1]
        end = body + sum(buffer[lacing:body])
        return bytes(buffer[start:end]) if end <= len(buffer) else None

    def _packets(self, page: bytes) -> Iterator[Packet | DuplexError]:
        _, flags, _, serial, sequence, _, segments = HEADER.unpack_from(page)
        if not flags & CONTINUED:
            self._packet = b""
        elif self._expected != (serial, sequence):
            self._packet = None
        self._expected = serial, sequence + 1

        at = HEADER.size + segments
        for size in page[HEADER.size : at]:
            if self._packet is not None:
                self._packet += page[at : at + size]
                if len(self._packet) > MAX_PACKET_BYTES:
                    self._packet = None
                    yield DuplexError("invalid_audio", f"Skipped an Ogg packet of over {MAX_PACKET_BYTES} bytes.")
            at += size
            if size < 255:
                packet, self._packet = self._packet, b""
                if packet:
                    yield Packet(packet, bool(flags & FIRST))


def _is_intact(page: bytes | None) -> bool:
    return page is not None and checksum(page) == page[CHECKSUM_AT : CHECKSUM_AT + 4]
