"""A caller's SDP offer, checked before anything is opened for it."""

from typing import NamedTuple

from aiortc import RTCRtpCodecCapability, RTCRtpSender
from aiortc.sdp import MediaDescription, SessionDescription

from duplex.errors import DuplexError
from duplex_server.transports.webrtc.audio import CODECS
from duplex_server.transports.webrtc.ice import worth_probing

MAX_LINES = 400  # a browser's has about 50


class Offer(NamedTuple):
    sdp: str
    codec: RTCRtpCodecCapability
    has_channel: bool


def invalid_offer(message: str) -> DuplexError:
    return DuplexError("invalid_offer", message)


def read_offer(sdp: str, behind_nat: bool) -> Offer:
    """Unless the server is `behind_nat`, the caller's candidates are dropped: its own checks show where it is."""
    description = _parsed(sdp)
    kinds = sorted(media.kind for media in description.media)
    if kinds not in (["audio"], ["application", "audio"]):
        raise invalid_offer("The offer must have one audio track, and may have a data channel. Video is not served.")
    bundles = [sorted(map(str, group.items)) for group in description.group if group.semantic == "BUNDLE"]
    if len(kinds) > 1 and bundles != [sorted({str(media.rtp.muxId) for media in description.media})]:
        raise invalid_offer("The offer must put its audio and its data channel in one BUNDLE group.")
    for media in description.media:
        if not (media.dtls and media.dtls.fingerprints and media.ice and media.ice.password):
            raise invalid_offer("The offer lacks a=fingerprint, a=setup or a=ice-pwd. Only WebRTC is served.")
        media.ice_candidates = worth_probing(media.ice_candidates) if behind_nat else []
        media.ice_candidates_complete = False  # or ICE would give up before the caller's first check came
    audio = next(media for media in description.media if media.kind == "audio")
    if audio.direction in ("sendonly", "inactive") or (audio.port == 0 and not audio.bundle_only):
        raise invalid_offer("The offer must be willing to receive audio.")
    audio.direction = audio.direction or "sendrecv"
    return Offer(str(description), _best_codec(audio), len(kinds) > 1)


def _parsed(sdp: str) -> SessionDescription:
    sdp = sdp.lstrip("\ufeff \r\n")
    if not sdp.startswith("v=0"):
        raise invalid_offer('The offer must be SDP, which begins with "v=0".')
    if len(sdp.splitlines()) > MAX_LINES:
        raise invalid_offer(f"The offer has more than {MAX_LINES} lines. Offer only audio and a data channel.")
    try:
        return SessionDescription.parse(sdp)
    except Exception as error:  # the parser raises whatever the text leads it to
        raise invalid_offer(f"The offer is not valid SDP: {str(error)[:100]!a}.") from None


def _best_codec(audio: MediaDescription) -> RTCRtpCodecCapability:
    offered = {(codec.mimeType.lower(), codec.clockRate) for codec in audio.rtp.codecs}
    for codec in RTCRtpSender.getCapabilities("audio").codecs:  # Opus comes first
        if codec.mimeType.lower() in CODECS and (codec.mimeType.lower(), codec.clockRate) in offered:
            return codec
    raise DuplexError("unsupported_codec", "The offer has none of the audio codecs served here: Opus, PCMU and PCMA.")
