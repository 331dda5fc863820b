"""From a call's trace to what its caller felt. Every duration returned is in milliseconds."""

import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from duplex.frames import FRAME_S
from duplex_clients.harness.scenarios import Scenario
from duplex_clients.harness.trace import REPLY_WAIT_S, CallerSpeech, Trace

SILENCE_S = 0.5  # shorter quiet is a gap between words
STOP_WITHIN_S = 1.5

Interval = tuple[float, float]


@dataclass
class Felt:
    latencies: list[tuple[float, float]]  # when, and how long
    sounds: list[Interval]  # the agent, as played
    replies: list[tuple[float, float]] = field(default_factory=list)
    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))


def frame_latencies(trace: Trace) -> list[tuple[float, float]]:
    """From sending each input frame to the output that it unlocks.

    Without frame numbers, input j stands against output j + 1: the one that would be played as j + 1 is spoken.
    """
    arrivals: dict[int, float] = {}
    position = 0.0
    for output in trace.outputs:
        if output.input_index is not None:
            arrivals.setdefault(output.input_index, output.arrived)
        elif trace.continuous:
            whole_before, position = int(position / FRAME_S + 1e-6), position + output.seconds
            for frame in range(whole_before, int(position / FRAME_S + 1e-6)):
                arrivals[frame - 1] = output.arrived
    return [(at, (at - trace.sent[j]) * 1000) for j, at in arrivals.items() if 0 <= j < len(trace.sent)]


def play(trace: Trace, buffer_s: float) -> tuple[list[Interval], int]:
    """When the agent is heard through a playout buffer, and how often that runs dry."""
    cuts = {each.event.turn_id: each.arrived for each in trace.boundaries if each.event.kind == "interrupted"}
    sounds: list[Interval] = []
    playhead, turn_id, sounded_turn_id, underruns = -math.inf, None, None, 0
    for output in trace.outputs:
        if not trace.sent or (output.turn_id is None and output.arrived < trace.sent[0]):
            continue  # a server's opening frame needs no input, and says nothing about its pace
        begins = playhead == -math.inf or (not trace.continuous and output.turn_id != turn_id)
        if begins or output.arrived > playhead + 1e-6:
            underruns += not begins and playhead <= trace.sent[-1]  # after that, the caller has hung up
            cut_short = turn_id in cuts and begins
            playhead = max(-math.inf if cut_short else playhead, output.arrived + buffer_s)
        turn_id = output.turn_id
        if output.sound:
            cut = math.inf if turn_id is None else cuts.get(turn_id, math.inf)
            start, end = playhead + output.sound[0], min(cut, playhead + output.sound[1])
            if start < end:
                # A quick answer to an interruption is no part of the speech that it stopped.
                follows_cut = sounded_turn_id in cuts and sounded_turn_id != turn_id
                goes_on = sounds and not follows_cut and start - sounds[-1][1] < SILENCE_S
                sounds.append((sounds.pop()[0] if goes_on else start, end))
                sounded_turn_id = turn_id
        playhead += output.seconds
    return sounds, underruns


def measure(trace: Trace, playout_ms: float, scenario: Scenario, has_turn_events: bool) -> Felt:
    sounds, underruns = play(trace, playout_ms / 1000)
    felt = Felt(frame_latencies(trace), sounds)
    samples, latencies = felt.samples, [ms for _, ms in felt.latencies]
    samples["frame_latency_ms"] = latencies
    samples["harness_lateness_ms"] = [seconds * 1000 for seconds in trace.lateness]
    felt.counts["underruns"] = underruns
    if trace.ready is None:
        return felt
    samples["ready_ms"] = [(trace.ready - trace.dialled) * 1000]
    samples["underruns_per_call"] = [underruns]
    if trace.continuous and (tenth := len(latencies) // 10):
        samples["drift_ms"] = [statistics.median(latencies[-tenth:]) - statistics.median(latencies[:tenth])]
    _split_latency(trace, felt)
    if scenario.takes_turns:
        _measure_turns(trace, felt, has_turn_events)
        samples["reply_ms"] = [ms for _, ms in felt.replies]
    elif scenario.expects_replies(trace):
        felt.counts["missed_replies"] = sum(_is_unanswered(mark, trace, sounds) for mark in trace.marks)
    return felt


def _is_unanswered(question: CallerSpeech, trace: Trace, sounds: list[Interval]) -> bool:
    """For a caller who does not listen, any sound will do."""
    due = question.end + REPLY_WAIT_S
    return trace.sent[-1] >= due - FRAME_S and not any(start <= due and end > question.end for start, end in sounds)


def _split_latency(trace: Trace, felt: Felt) -> None:
    for j, group in itertools.groupby(trace.outputs, lambda output: output.input_index):
        output = next(group)
        if j is not None and 0 <= j < len(trace.sent) and output.queue_ms is not None and output.compute_ms is not None:
            felt.samples["server_queue_ms"].append(output.queue_ms)
            felt.samples["server_compute_ms"].append(output.compute_ms)
            felt.samples["transit_ms"].append(
                (output.arrived - trace.sent[j]) * 1000 - output.queue_ms - output.compute_ms
            )


def _measure_turns(trace: Trace, felt: Felt, has_turn_events: bool) -> None:
    """Speech that the call's end cut short is not judged."""
    over = trace.sent[-1] if trace.sent else 0
    meant_to_stop: list[CallerSpeech] = []
    for mark in trace.marks:
        during = next((end for start, end in felt.sounds if start <= mark.start < end + SILENCE_S), None)
        following = next((start for start, _ in felt.sounds if start > mark.start), None)
        if mark.purpose == "question":
            if following is not None and following < mark.end:
                felt.counts["false_interruptions"] += 1  # the agent cut in on the caller
            elif following is not None and following <= mark.end + REPLY_WAIT_S:
                felt.replies.append((following, (following - mark.end) * 1000))
            elif over >= mark.end + REPLY_WAIT_S - FRAME_S:
                felt.counts["missed_replies"] += 1
        elif mark.purpose == "fragment":
            resumed = next((later.start for later in trace.marks if later.start > mark.start), mark.end)
            felt.counts["false_interruptions"] += following is not None and following <= resumed
        elif during is not None and over >= mark.start + STOP_WITHIN_S + SILENCE_S:
            if mark.purpose == "interruption":
                felt.samples["stop_ms"].append(max(0, during - mark.start) * 1000)
                felt.counts["missed_interruptions"] += during > mark.start + STOP_WITHIN_S
            elif not has_turn_events:  # so only the sound can tell, and it cannot tell this from a short answer
                felt.counts["false_interruptions"] += during <= mark.start + STOP_WITHIN_S
        if mark.purpose != "backchannel":
            meant_to_stop.append(mark)
    for cut in (each.arrived for each in trace.boundaries if each.event.kind == "interrupted"):
        felt.counts["false_interruptions"] += not any(
            mark.start <= cut <= max(mark.end + 1, mark.start + STOP_WITHIN_S) for mark in meant_to_stop
        )
