"""The core's messages as bare tuples, for crossing between processes.

Pickle looks up the class of every named tuple, enum and array, which would cost more than the rest of a row's work.
"""

import dataclasses
import functools
import pickle
from typing import Any

import numpy as np

from duplex.core.messages import FromCore, Open, Report, Request, StepResult, ToCore
from duplex.frames import Pcm
from duplex.models.base import Directive, Output
from duplex.options import SessionOptions
from duplex.scheduler.job import Demand, Phase
from duplex.turns.values import Encode, Progress, SetPersona, SetSpeech, Step

_raw: Any = pickle.PickleBuffer  # an array's bytes, with no copy. They come back writable if they were
DIRECTIVES = {each.value: each for each in Directive}


def pack_request(message: ToCore) -> Any:
    if not isinstance(message, Request):
        return message._replace(options=_for_model(message.options)) if isinstance(message, Open) else message
    call_id, ops, demand, step = message
    stepped = step and (None if step.pcm is None else _raw(step.pcm), step.directive.value, step.due)
    return call_id, [*map(_pack_op, ops)], (demand.phase.value, demand.reply, demand.reply_frames), stepped


def unpack_request(packed: Any) -> ToCore:
    """A front end keeps each persona pickled, since opening one would take torch."""
    if type(packed) is not tuple:
        message: ToCore = packed
        return message._replace(persona=pickle.loads(message.persona)) if isinstance(message, Open) else message
    call_id, ops, demand, step = packed
    step = step and Step(step[0] and _samples(step[0]), DIRECTIVES[step[1]], step[2])
    return Request(call_id, ops and [*map(_unpack_op, ops)], _demand(*demand), step)


def pack_report(report: FromCore) -> Any:
    if not isinstance(report, Report):
        return report
    call_id, ready, backlogged, progress, encoded, ops_cpu_s, recalled, result = report
    stepped = result and (_raw(result.output.pcm), result.output[1:], result.started, result.ended)
    return call_id, ready, backlogged, (*progress,), encoded, ops_cpu_s, recalled, stepped


def unpack_report(packed: Any) -> FromCore:
    if type(packed) is not tuple:
        failed: FromCore = packed
        return failed
    call_id, ready, backlogged, progress, encoded, ops_cpu_s, recalled, result = packed
    result = result and StepResult(Output(_samples(result[0]), *result[1]), *result[2:])
    return Report(call_id, ready, backlogged, Progress(*progress), encoded, ops_cpu_s, recalled, result)


def _pack_op(op: Any) -> Any:
    if isinstance(op, Encode):
        return [*map(_raw, op.frames)]
    return SetSpeech(_for_model(op.options)) if isinstance(op, SetSpeech) else op


def _unpack_op(op: Any) -> Any:
    if isinstance(op, list):
        return Encode(tuple(map(_samples, op)))
    return SetPersona(pickle.loads(op.persona)) if isinstance(op, SetPersona) else op


def _for_model(options: SessionOptions) -> SessionOptions:
    """Tools hold functions, and the persona stands for the prompt and the voice."""
    return dataclasses.replace(options, tools=(), prompt=None, voice=None, metadata={})


def _samples(data: bytes | bytearray) -> Pcm:
    return np.frombuffer(data, np.float32)


@functools.lru_cache(1024)
def _demand(phase: int, reply: int, reply_frames: int) -> Demand:
    return Demand(Phase(phase), reply=reply, reply_frames=reply_frames)
