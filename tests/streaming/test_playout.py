"""Pacing, and the count of what was heard, on a clock that the test owns."""

import asyncio
import random

import numpy as np
import pytest

from duplex import AudioEvent, DuplexError, TurnEvent
from duplex.commands import Played
from duplex.frames import FRAME_S, FRAME_SAMPLES, SAMPLE_RATE
from duplex.streaming.codec import Codec
from duplex.streaming.playout import Playout, PlayoutQueue
from tests.harness.planted import VirtualLoop
from tests.support.audio import tone


def frame(turn_id, value=0.5):
    return AudioEvent(pcm=np.full(FRAME_SAMPLES, value, np.float32), index=0, input_index=0, turn_id=turn_id, at_ms=0)


def turn(kind, turn_id=1):
    return TurnEvent(kind=kind, turn_id=turn_id, at_ms=0, reason="")


def test_each_turn_that_is_cleared_reports_how_far_it_got():
    unheard = PlayoutQueue()
    numbers = [unheard.add(turn_id, 80) for turn_id in (1, 1, 1, None, 3, 3)]
    unheard.heard(numbers[1])
    unheard.heard(numbers[0])  # late
    assert unheard.ms == 320 and unheard.clear() == [Played(1, 160), Played(3, 0)]
    unheard.add(5, 80)
    unheard.heard(numbers[-1])  # a mark that the clearing sent back
    assert unheard.clear() == [Played(5, 0)] and unheard.clear() == []


def test_a_listener_that_never_plays_is_a_slow_reader():
    unheard = PlayoutQueue()
    with pytest.raises(DuplexError, match="too long"):
        for _ in range(376):
            unheard.add(1, 80)


def test_only_an_interruption_clears_it():
    playout = Playout()
    for event in (*[frame(1)] * 5, turn("agent_ended"), turn("user_started", 2)):
        assert playout.take(event) is None
    assert playout.take(turn("interrupted")) == [Played(1, 0)] and not playout.ms


def test_only_silence_between_turns_is_left_out_to_make_up_a_delay():
    playout = Playout()
    for event in (*[frame(None, 0)] * 10, frame(1, 0), frame(None)):
        if not playout.is_surplus(event):
            playout.take(event)
    assert playout.ms == (3 + 2) * 80


def in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(coroutine)


async def listen(playout, seconds):
    loop = asyncio.get_running_loop()
    return [(await playout.next_packet(), loop.time()) for _ in range(round(seconds / 0.02))]


@pytest.mark.parametrize("seed", range(3))
def test_frames_that_come_unevenly_play_at_once_and_with_no_gap(seed):
    async def main():
        loop, rng, playout = asyncio.get_running_loop(), random.Random(seed), Playout()
        start = loop.time() + 0.205
        for number in range(20):
            loop.call_at(start + number * FRAME_S + (number and rng.uniform(0, 0.05)), playout.take, frame(1))
        loop.call_at(start + 20 * FRAME_S, playout.take, turn("agent_ended"))
        packets = await listen(playout, 3)
        spoken = [place for place, (packet, _) in enumerate(packets) if packet.any()]
        assert spoken == list(range(spoken[0], spoken[0] + 80))
        assert packets[spoken[0]][1] == pytest.approx(start, abs=0.002)
        assert packets[-1][1] - packets[0][1] == pytest.approx(2.98, abs=0.002)

    in_virtual_time(main())


def test_a_burst_is_paced_and_an_interruption_fades_it_out():
    async def main():
        playout = Playout()
        for _ in range(10):
            playout.take(frame(1))
        packets = await listen(playout, 0.2)
        assert packets[-1][1] - packets[0][1] == pytest.approx(0.16, abs=0.002)  # one packet ahead
        assert playout.take(turn("interrupted")) == [Played(1, 200)]
        (fade, _), (after, _) = await listen(playout, 0.04)
        assert fade[0] == 0.5 and np.abs(np.diff(fade)).max() < 0.01 and not fade[-1] and not after.any()
        await playout.drained()

    in_virtual_time(main())


@pytest.mark.parametrize(("encoding", "rate"), [("pcmu", 8000), ("pcma", 8000), ("s16", 16_000), ("s16", 24_000)])
def test_a_codec_gives_as_much_time_as_it_takes_and_keeps_the_sound(encoding, rate):
    codec, sound = Codec(encoding, rate), tone(0.8, hertz=1000)
    packets = [codec.decode(codec.encode(pcm)) for pcm in sound.reshape(-1, SAMPLE_RATE // 50)]
    assert {len(packet) for packet in packets} == {SAMPLE_RATE // 50}
    back = np.concatenate(packets)[2400:]
    assert min(np.abs(back - sound[2400 - delay : len(sound) - delay]).max() for delay in range(120)) < 0.02
