"""Every way that the floor can change hands. docs/turns.md shows this table, and a test keeps the two equal."""

import enum

from duplex.events import TurnKind


class State(enum.Enum):
    IDLE = enum.auto()  # nobody's turn
    USER = enum.auto()
    STARTING = enum.auto()  # the agent has been asked to speak, and has not yet
    AGENT = enum.auto()
    OVERLAP = enum.auto()  # the user is heard over the agent: a backchannel or a turn, it is too soon to say
    BOTH = enum.auto()  # both have a turn


class Notice(enum.Enum):
    """A change that is no boundary, but that the conversation acts on."""

    USER_SPEAKING = enum.auto()  # they have taken the floor, or gone on after a pause
    USER_PAUSED = enum.auto()
    REPLY_WANTED = enum.auto()
    AGENT_STOPPED = enum.auto()  # the model must drop what it was about to say
    CLASSIFY_PAUSE = enum.auto()
    CLASSIFY_OVERLAP = enum.auto()


class Trigger(enum.Enum):
    SPEECH = enum.auto()  # the user's voice begins
    NOISE = enum.auto()  # it was too short to be a voice
    FADE = enum.auto()  # it was a backchannel
    BARGE_IN = enum.auto()  # it was more, by its words or its length, with `barge_in` on
    TALK_OVER = enum.auto()  # likewise, with `barge_in` off
    USER_DONE = enum.auto()
    START = enum.auto()
    AGENT_SPOKE = enum.auto()
    AGENT_DONE = enum.auto()
    INTERRUPT = enum.auto()


S, T = State, Trigger
TRANSITIONS: dict[tuple[State, Trigger], tuple[State, tuple[TurnKind, ...]]] = {
    (S.IDLE, T.SPEECH): (S.USER, ("user_started",)),
    (S.IDLE, T.START): (S.STARTING, ()),
    (S.IDLE, T.AGENT_SPOKE): (S.AGENT, ("agent_started",)),
    (S.USER, T.USER_DONE): (S.IDLE, ("user_ended",)),
    (S.USER, T.START): (S.STARTING, ("user_ended",)),
    (S.USER, T.AGENT_SPOKE): (S.BOTH, ("agent_started",)),
    (S.STARTING, T.SPEECH): (S.USER, ("user_started",)),
    (S.STARTING, T.AGENT_SPOKE): (S.AGENT, ("agent_started",)),
    (S.STARTING, T.AGENT_DONE): (S.IDLE, ()),
    (S.STARTING, T.INTERRUPT): (S.IDLE, ()),
    (S.AGENT, T.SPEECH): (S.OVERLAP, ()),
    (S.AGENT, T.AGENT_DONE): (S.IDLE, ("agent_ended",)),
    (S.AGENT, T.INTERRUPT): (S.IDLE, ("interrupted", "agent_ended")),
    (S.OVERLAP, T.NOISE): (S.AGENT, ()),
    (S.OVERLAP, T.FADE): (S.AGENT, ("backchannel",)),
    (S.OVERLAP, T.BARGE_IN): (S.USER, ("user_started", "interrupted", "agent_ended")),
    (S.OVERLAP, T.TALK_OVER): (S.BOTH, ("user_started",)),
    (S.OVERLAP, T.AGENT_DONE): (S.USER, ("agent_ended", "user_started")),
    (S.OVERLAP, T.INTERRUPT): (S.USER, ("user_started", "interrupted", "agent_ended")),
    (S.BOTH, T.USER_DONE): (S.AGENT, ("user_ended",)),
    (S.BOTH, T.BARGE_IN): (S.USER, ("interrupted", "agent_ended")),
    (S.BOTH, T.AGENT_DONE): (S.USER, ("agent_ended",)),
    (S.BOTH, T.INTERRUPT): (S.USER, ("interrupted", "agent_ended")),
}

AGENT_SPEAKING = (S.AGENT, S.OVERLAP, S.BOTH)
AGENT_HAS_FLOOR = (S.STARTING, *AGENT_SPEAKING)
USER_HAS_TURN = (S.USER, S.BOTH)
