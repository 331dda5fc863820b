"""The frames that open a call: a voice, then a prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from duplex.cache.pages import PAGE
from duplex.frames import Tokens
from duplex.prefill.columns import AGENT, SINE, STREAMS, TEXT, USER, held_frames

# The assistant role that PersonaPlex was trained on.
DEFAULT_PROMPT = "You are a wise and friendly teacher. Answer questions or provide advice in a clear and engaging way."
GAP_FRAMES = 6
SYSTEM_TAG = "<system>"


@dataclass(frozen=True)
class Voice:
    frames: Tokens  # [n, 17]
    embeddings: Tensor | None = None  # [n - 1, dim]: a .pt voice stores its first columns already embedded
    digest: bytes = b""  # of the embeddings


@dataclass(frozen=True)
class Persona:
    frames: Tokens  # [n, 17]
    embeddings: Tensor | None = None
    prefix_keys: tuple[bytes, ...] = ()


NO_VOICE = Voice(np.zeros((0, STREAMS), np.int64))
NO_PERSONA = Persona(NO_VOICE.frames)


def quiet_frames(count: int) -> Tokens:
    frames = held_frames(count)
    frames[:, USER] = SINE
    return frames


def voice_from_codes(codes: Tokens) -> Voice:
    frames = quiet_frames(len(codes))
    frames[:, AGENT] = codes
    return Voice(frames)


def wrap_prompt(prompt: str) -> str:
    prompt = prompt.strip()
    if not prompt or (prompt.startswith(SYSTEM_TAG) and prompt.endswith(SYSTEM_TAG)):
        return prompt
    return f"{SYSTEM_TAG} {prompt} {SYSTEM_TAG}"


def build_persona(voice: Voice, prompt_ids: list[int]) -> Persona:
    prompt = quiet_frames(len(prompt_ids) + 2 * GAP_FRAMES)
    prompt[GAP_FRAMES:-GAP_FRAMES, TEXT] = prompt_ids
    frames = np.concatenate([voice.frames, prompt])

    # A prefix key hashes a page and all before it. The page with the last frame gets none: in `duplex` mode a step
    # writes that frame, so prefill cannot share it.
    keys, running = [], hashlib.sha256(voice.digest)
    for start in range(0, len(frames) - PAGE, PAGE):
        running.update(frames[start : start + PAGE].tobytes())
        keys.append(running.digest())
    return Persona(frames, voice.embeddings, tuple(keys))


def keys_for_adapter(prefix_keys: Sequence[bytes], adapter: int) -> Sequence[bytes]:
    """The same frames give other keys and values through a LoRA adapter, so only its own calls may share them."""
    return [key + adapter.to_bytes(4) for key in prefix_keys] if adapter else prefix_keys
