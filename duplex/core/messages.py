"""All that passes between the front end and a core for a call. They are plain values, sent in batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from duplex.errors import DuplexError
from duplex.models.base import Output
from duplex.options import SessionOptions
from duplex.scheduler.job import Demand
from duplex.turns.values import ModelOp, Progress, Step


class Open(NamedTuple):
    call_id: str
    persona: Any
    options: SessionOptions


class Close(NamedTuple):
    call_id: str


class Request(NamedTuple):
    """What a call wants now. It replaces the last request, so one with no `step` recalls a step that has not begun.

    Every `step` gets one report: its output, or that it was recalled. So does every request that has `ops`.
    """

    call_id: str
    ops: Sequence[ModelOp]
    demand: Demand
    step: Step | None


class StepResult(NamedTuple):
    output: Output
    started: float
    ended: float


class Report(NamedTuple):
    """How a call stands in the core, and what has happened to it since its last report."""

    call_id: str
    ready: bool  # the model has its persona
    backlogged: bool  # it has as much audio to prefill as it may hold
    progress: Progress
    encoded: int = 0  # frames of the user's that have left the encoder's queue
    ops_cpu_s: float | None = None  # what a request's ops cost, if this report is for one
    recalled: bool = False
    result: StepResult | None = None


class Failed(NamedTuple):
    """The call was refused, or its work went wrong. The front end must close it."""

    call_id: str
    error: DuplexError


ToCore = Open | Close | Request
FromCore = Report | Failed
