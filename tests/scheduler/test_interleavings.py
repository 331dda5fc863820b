"""Seeded random calls: audio, commands and disconnects in any order, on too little memory."""

import random
from collections import Counter

import pytest

from duplex.cache.pages import window_pages
from duplex.commands import Clear, Commit, Interrupt, Played, Respond, Say
from duplex.scheduler.costs import Cost, Costs, Piggyback
from duplex.scheduler.job import Capacity
from duplex.turns.conversation import Conversation
from tests.support.audio import silence, tone
from tests.support.scripted import ScriptedModel
from tests.support.virtual import Rig

CONTEXT = 160
WINDOW = window_pages(CONTEXT)


def improvise(rig, rng, hangs_up=True):
    mode = rng.choice(["turn", "turn", "turn", "duplex"])
    caller = rig.connect(
        mode=mode,
        prompt="word " * rng.choice([0, 20, 20, 60]),
        realtime=rng.random() < 0.7,
        endpointing="manual" if mode == "turn" and rng.random() < 0.3 else "vad",
        barge_in=rng.random() < 0.7,
        auto_respond=rng.random() < 0.8,
        idle_ms=rng.choice([None, 1000]),
        window_s=rng.choice([None, None, 5]),
        greeting=rng.choice([False, False, True, "Hello."]),
        max_turn_ms=rng.choice([400, 4000, 4000, None]),
    )
    commands = [Commit(), Clear(), Respond(), Interrupt(), Say("A few words."), Say("And so ", final=False), Say("")]
    for _ in range(rng.randint(1, 25)):
        seconds = rng.choice([0.08, 0.3, 0.6, 1.5, 4])
        match rng.choices(["speak", "pause", "stall", "command", "played", "update"], [4, 4, 1, 5, 1, 1])[0]:
            case "speak":
                caller.send(tone(seconds), burst=rng.random() < 0.2)
            case "pause":
                caller.send(silence(seconds), burst=rng.random() < 0.2)
            case "stall":
                caller.wait(seconds)
            case "command":
                caller.command(rng.choice(commands))
            case "played":
                caller.command(Played(rng.randint(0, 5), rng.randint(0, 2000)))
            case "update":
                endpointing = rng.choice(["vad", "manual"]) if mode == "turn" else "vad"
                caller.update(**rng.choice([{"prompt": "new " * rng.randint(0, 60)}, {"endpointing": endpointing}]))
    caller.hangs_up = rng.random() < 0.25 and hangs_up
    if caller.hangs_up:
        rig.at(rig.now + rng.uniform(0, 15), caller.mailbox.close)
    return caller.end()


def check_pages(scheduler):
    """Every reference that the pools count is held by a call or by the prefix cache."""
    residency = scheduler.residency
    held = Counter(page for job in scheduler.jobs for page in job.table.pages)
    held.update(residency.prefixes._pages.values())
    held.update(-host_page for host_page in residency.host_copies.values())
    assert all(page in job.table.pages for job, page in residency.host_copies)
    for pool, sign in ((residency.pool, 1), (residency.host, -1)):
        pages = range(1, pool.size + 1)
        assert [pool.references(page) for page in pages] == [held[sign * page] for page in pages]
    assert residency.unclaimed() >= 0


def check_boundaries(caller):
    open_turns, seen = {}, set()
    for event in caller.events:
        if event.type == "audio" and (event.turn_id or caller.options.mode == "turn"):
            assert event.turn_id == open_turns["agent"]
        if event.type != "turn":
            continue
        role, _, edge = event.kind.partition("_")
        if edge == "started":
            assert role not in open_turns
            assert event.turn_id not in seen
            open_turns[role] = event.turn_id
            seen.add(event.turn_id)
        elif edge == "ended":
            assert open_turns.pop(role) == event.turn_id
        elif event.kind != "user_idle":
            assert open_turns["agent"] == event.turn_id
    assert caller.hangs_up or not open_turns
    assert [event.index for event in caller.audio] == list(range(len(caller.audio)))


def play(seed):
    rng = random.Random(seed)
    costs = Costs(Cost(rng.choice([0.005, 0.04]), 0.001), Cost(0.001, 1e-4), Cost(0.005, 5e-4), Cost(0, 0.002))
    costs.asynchronous = seed % 2 == 1
    costs.piggybacks = (Piggyback(16, 2), Piggyback(64, 5)) if seed % 4 == 1 else ()
    capacity = Capacity(6, CONTEXT, rng.randint(1, 3) * WINDOW, rng.randint(0, 5) * WINDOW)
    rig = Rig(
        ScriptedModel(chatty=rng.random() < 0.3, ignored_starts=rng.randint(0, 2), capacity=capacity, costs=costs)
    )
    scheduler = rig.worker.core.scheduler
    rig.after_pass = lambda: check_pages(scheduler)
    callers = []
    for _ in range(6):
        callers.append(improvise(rig, rng))
        rig.run(rng.choice([0, 0.1, 3]))
    rig.run(0.001)
    admitted = [caller for caller in callers if not caller.error or caller.error.code != "server_full"]
    rig.finish(*admitted, within=300)  # none starves, and none fails
    rig.run(0.1)

    assert admitted
    for caller in admitted:
        check_boundaries(caller)
    assert scheduler.residency.pool.free + len(scheduler.residency.prefixes) == capacity.pages
    assert scheduler.residency.host.free == capacity.host_pages
    return callers


@pytest.mark.parametrize("seed", range(20))
def test_the_short_way_for_quiet_frames_changes_nothing(seed, monkeypatch):
    def events():
        callers = play(seed)
        return [[(repr(event), caller.time_of(event)) for event in caller.events] for caller in callers]

    quick = events()
    monkeypatch.setattr(Conversation, "is_at_rest", False)
    assert events() == quick


@pytest.mark.parametrize("seed", range(60))
def test_turns_stay_legal_pages_stay_counted_and_every_call_ends(seed, request):
    if seed % 3:  # so that the host fills too, and calls are dropped to their tapes
        request.getfixturevalue("any_load")
    play(seed)
