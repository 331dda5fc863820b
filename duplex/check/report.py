"""Runs each check in turn, and says what it found as it goes."""

import dataclasses
import gc
import platform
import time
from collections.abc import Callable
from typing import Any

import torch

from duplex.check import callers, profiling, speed
from duplex.check.agreement import prefill_error
from duplex.check.quality import format_changes
from duplex.check.steering import try_steering
from duplex.errors import DuplexError
from duplex.frames import Tokens
from duplex.models.personaplex.fast_path import FastPathReport
from duplex.models.personaplex.invariance import FRAMES, same_frames
from duplex.models.personaplex.kernel_checks import Verdict
from duplex.models.personaplex.load import cpu_speed, load_and_report
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.probe import TIMED_BATCH, tolerance_for
from duplex.models.personaplex.stepper import Stepper
from duplex.options import EngineOptions
from duplex.scheduler.admission import Load, Wanted
from duplex.system.devices import bandwidth

STAGES = 8
ROUND_S = {"cpu": 2.0, "cuda": 6.0}  # for each number of callers

Findings = dict[str, Any]


class Report:
    """Announces each stage before it starts, so that a slow one is not mistaken for a hang."""

    def __init__(self, say: Callable[[str], None], save: Callable[[Findings], object] = lambda _: None) -> None:
        self.findings: Findings = {"complete": False}
        self._say, self._save, self._started, self._stage = say, save, time.monotonic(), 0

    def found(self, findings: Findings) -> None:
        self.findings |= findings
        self._save(self.findings)

    def stage(self, title: str) -> None:
        self._stage += 1
        gap = "\n" if self._stage > 1 else ""
        self._say(f"{gap}[{self._stage}/{STAGES}, at {time.monotonic() - self._started:.0f} s] {title}")

    def line(self, text: str) -> None:
        self._say(f"  {text}")


@torch.inference_mode()
def check(
    name: str, options: EngineOptions, say: Callable[[str], None], save: Callable[[Findings], object] = lambda _: None
) -> Findings:
    """`passed` is about the engine's arithmetic. Speed, and what the model chose to do, are reported and not judged.

    `save` gets the findings so far after each stage, since a GPU may be had for only minutes.
    """
    out = Report(say, save)
    conversation = _check_served_model(name, options, out)
    gc.collect()  # the next stage needs that model's memory
    out.found(_check_formats(name, options, conversation, out) | {"complete": True})
    say("\nPassed." if out.findings["passed"] else "\nFAILED.")
    return out.findings


def _check_served_model(name: str, options: EngineOptions, out: Report) -> Tokens:
    out.stage(f"Loading {name}, and on a GPU compiling its kernels")
    model, formats, fast_path, _ = load_and_report(name, options)
    device, info = model.network.device, model.info
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    out.line(f"{info.name} in {info.precision} on {where}, {info.path} path, torch {torch.__version__}")
    for remark in filter(None, (info.notice, cpu_speed(model, formats) if device.type == "cpu" else None)):
        out.line(remark)
    out.found({"model": info.name, "device": where, "precision": info.precision, "path": info.path})
    with model.on_device():
        out.found(check_agreement(model, fast_path, out))
        steering, conversation = _check_steering(model, out)
        out.found({"steering": steering})
        invariance = check_invariance(model, out)
        passed = out.findings["passed"] and (invariance["holds"] or not options.batch_invariant)
        out.found({"batch_invariance": invariance, "passed": passed})
        out.found(_check_speed(model, out))
        out.found(_check_capacity(model, options, out))
        out.found(_check_profile(model, out))
    return conversation


def check_agreement(model: PersonaPlex, fast_path: FastPathReport | None, out: Report) -> Findings:
    """Start-up has compared the fast path already, if there is one."""
    out.stage("Agreement")
    if fast_path is None:
        out.line("kernels and graphs: not compared, as they need a GPU")
    report = fast_path or FastPathReport()
    steps = [*report.steps, Verdict("prefill against stepping", prefill_error(Stepper(model)), tolerance_for(model))]
    labelled = {f"{operator}, at worst for {each.case}": each for operator, each in report.kernels.items()}
    for label, each in (labelled | {each.case: each for each in steps}).items():
        out.line(f"{label}: {each.error:.2g} ({'within' if each.passed else 'PAST'} {each.tolerance:.2g})")

    return {
        "errors": {each.case: each.error for each in steps},
        "kernels": {operator: each._asdict() for operator, each in report.kernels.items()},
        "tilings": report.tilings,
        "passed": not report.problems and all(each.passed for each in steps),
    }


def _check_steering(model: PersonaPlex, out: Report) -> tuple[Findings, Tokens]:
    out.stage(
        "Steering" + (" (these weights are noise, so they should not obey)" if "seeded:" in model.info.name else "")
    )
    trials, conversation = try_steering(Stepper(model))
    for label, trial in trials.items():
        out.line(f"{label}: {'obeyed' if trial.obeyed else 'NOT OBEYED'}; {trial.detail}")
    return {label: trial._asdict() for label, trial in trials.items()}, conversation


def check_invariance(model: PersonaPlex, out: Report) -> Findings:
    """The mode is tried even if it was not asked for, so that one run says whether it works here and what it costs."""
    out.stage("A seeded call, alone and in company")
    served, found = (model.fixed_batch, model.runner.ops, model.info), {}
    try:
        for label in ["batch_invariant"] if model.fixed_batch else ["default", "batch_invariant"]:
            if label == "batch_invariant":
                model.make_invariant()
            same, lone_ms = same_frames(model), speed.time_lone_step(Stepper(model))
            out.line(
                f"{label}: the same bits in the first {same} of {FRAMES} frames; a lone step takes {lone_ms:.1f} ms"
            )
            found[label] = {"same_frames": same, "lone_step_ms": lone_ms}
    finally:
        model.fixed_batch, model.runner.ops, model.info = served
    return {**found, "frames": FRAMES, "holds": same == FRAMES}


def _check_speed(model: PersonaPlex, out: Report) -> Findings:
    out.stage("Speed")
    stepper, bytes_per_s, steps = Stepper(model), bandwidth(model.network.device), []
    stepper.fill_with_noise()
    out.line(f"Memory reads at {bytes_per_s / 1e9:.0f} GB/s")
    out.line("calls  frames   step ms  floor ms")
    for timing in speed.time_steps(stepper, bytes_per_s):
        out.line(f"{timing.calls:5} {timing.frames:7} {timing.step_ms:9.1f} {timing.floor_ms:9.1f}")
        steps.append(timing._asdict())
    frames, persona_ms = min(speed.PERSONA_FRAMES, model.capacity.context // 2), speed.time_persona(stepper)
    out.line(f"A new persona of {frames} frames takes {persona_ms:.1f} ms")
    if link := speed.host_link(model):
        out.line(f"Pages go to the host at {link['park'] / 1e9:.1f} GB/s, and come back at {link['restore'] / 1e9:.1f}")
    return {"bytes_per_s": bytes_per_s, "steps": steps, "persona_ms": persona_ms, "host_link_bytes_per_s": link}


def _check_capacity(model: PersonaPlex, options: EngineOptions, out: Report) -> Findings:
    out.stage("Real-time callers, speaking recorded speech")
    capacity, load = model.capacity, Load(model.capacity, model.costs)
    calls = {
        "duplex": min(capacity.sessions, capacity.pages // capacity.window),
        "turn": min(capacity.sessions, (capacity.pages + capacity.host_pages) // capacity.window),
        "admitted_duplex": load.most_calls(Wanted(always_speaking=True)),
        "admitted_turn": load.most_calls(Wanted(always_speaking=False)),
    }
    out.line(f"Memory holds {calls['duplex']} duplex calls or {calls['turn']} turn calls, at a full window")
    out.line(f"Admission takes {calls['admitted_duplex']} duplex calls or {calls['admitted_turn']} turn calls")

    def show(each: callers.Round) -> None:
        added = "" if each.added_ms is None else f"{each.added_ms:.0f}"
        counts = each.callers, each.mean_age, each.frames, each.late_frames, each.parked
        out.line(f"{' '.join(f'{count:7}' for count in counts)} {added:>9}  {' '.join(each.errors[:1])}".rstrip())

    findings: Findings = {"calls": calls}
    for mode, prefix in (("duplex", ""), ("turn", "turn_")):
        out.line("callers     age  frames    late  parked  added ms")
        rounds = callers.run_callers(
            model, options, mode, calls[f"admitted_{mode}"], ROUND_S[model.network.device.type], show
        )
        served = calls[f"{prefix}real_time"] = max((each.callers for each in rounds if each.in_real_time), default=0)
        out.line(f"{served} {mode} callers were served with under {callers.LATE_SHARE:.1%} of frames late")
        findings[f"{prefix}callers"] = [each._asdict() for each in rounds]
    return findings


def _check_profile(model: PersonaPlex, out: Report) -> Findings:
    out.stage("Profile")
    stepper, capacity, slowest = Stepper(model), model.capacity, []
    counts = profiling.count_step(stepper)
    out.line(f"A step has {', '.join(f'{count} {name}'.replace('_', ' ') for name, count in counts.items())}")
    for calls in sorted({1, min(TIMED_BATCH, capacity.sessions, capacity.pages // capacity.window)}):
        kernels = profiling.slowest_kernels(stepper, calls, capacity.context)
        out.line(f"The slowest in a batch of {calls}, at a full window:")
        for kernel in kernels:
            out.line(f"{kernel.ms:8.2f} ms {kernel.runs:5} x {kernel.name[:80]}")
        slowest.append({"calls": calls, "kernels": [kernel._asdict() for kernel in kernels]})
    return {"step": counts, "slowest": slowest}


def _check_formats(name: str, options: EngineOptions, conversation: Tokens, out: Report) -> Findings:
    out.stage("What narrow formats change, in the conversation from the steering trials")
    changes: dict[str, dict[str, float]] = {}
    on_gpu = torch.cuda.is_available() and options.device != "cpu"
    for device in [options.device, "cpu"] if on_gpu else ["cpu"]:  # a small card has no room for full precision
        try:
            for label, change in format_changes(name, dataclasses.replace(options, device=device), conversation):
                moved = f"log-probabilities move by {change.mean:.4f} on average, and {change.max:.4f} at most"
                out.line(f"{label}: perplexity {change.perplexity:+.2%}; {moved}")
                changes[label] = change._asdict()
            break
        except DuplexError as error:
            if error.code != "out_of_memory":
                raise
            out.line(f"Full precision does not fit on {'the host' if device == 'cpu' else 'the GPU. Trying the CPU'}.")
    return {
        "eight_bit": {label: change for label, change in changes.items() if label.startswith("int8")},
        "four_bit": {label: change for label, change in changes.items() if label.startswith("int4")},
    }
