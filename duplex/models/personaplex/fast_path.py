"""Moves a model from the plain path to Triton kernels and CUDA graphs, keeping each part that proves itself.

1. Each kernel is judged alone. One that fails is replaced by its twin, and the others stay.
2. Where a kernel has several tilings, the quickest on this card is chosen.
3. Whole steps with those kernels are compared with the plain path, and their graphs with the same steps uncaptured.
4. Steps with a piggyback are compared with the same work in passes of its own.
"""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from duplex.cache.formats import Float
from duplex.errors import DuplexError
from duplex.kernels.ops import PLAIN, Candidates, Kernel, Kernels
from duplex.models.personaplex.kernel_checks import KernelChecks, KernelError, Verdict
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.probe import largest_error, piggyback_trial, step_seconds, tolerance_for, trial
from duplex.models.personaplex.runner import NewCapture, Runner, bucket_sizes, piggyback_sizes

PLAIN_PATH_SESSIONS = 4  # attention's twin takes one call at a time
# Correct bfloat16 steps differ by up to 0.07, as rounding builds up over the layers. Unrelated results differ by 1.4.
LOOSE_TOLERANCE = 0.3
WORTH_SWITCHING = 0.98  # of the best time so far. A tiling changes the rounding, so noise in the timing should not pick
SKIP_VARIABLE = "DUPLEX_SKIP_KERNELS"
ADVICE = {  # for a failure whose text contains the key
    "No module named 'triton": "Install Triton with `pip install triton`.",
    "C compiler": "Triton needs a C compiler: install one, such as Debian's build-essential, or name it in CC.",
    "Python.h": "Triton needs Python's headers: install them, such as Debian's python3-dev.",
    "libcuda": "Triton cannot find the driver's libcuda.so: set TRITON_LIBCUDA_PATH to its folder.",
    "Permission denied": "Triton cannot write its cache: set TRITON_CACHE_DIR to a folder that it can.",
    "Read-only file system": "Triton cannot write its cache: set TRITON_CACHE_DIR to a folder that it can.",
    "bf16": "This card may be too old for bfloat16. Try --dtype float16.",
}
REPORT_IT = "Please report it, with the output of `duplex check`."

log = logging.getLogger("duplex")


@dataclass
class FastPathReport:
    kernels: dict[str, Verdict] = field(default_factory=dict)  # the worst case of each operator's kernel
    tilings: dict[str, int] = field(default_factory=dict)  # which candidate was chosen, where there were several
    steps: list[Verdict] = field(default_factory=list)  # the comparisons of whole steps
    problems: dict[str, list[str]] = field(default_factory=dict)  # what went wrong, and the parts that it cost

    def drop(self, part: str, problem: str, failure: BaseException | None = None) -> None:
        if problem not in self.problems:  # a missing compiler stops every kernel: one traceback is enough
            log.warning("Not using %s: %s", part, problem, exc_info=failure)
        self.problems.setdefault(problem, []).append(part)


def adopt_fast_path(
    model: PersonaPlex,
    weight_bits: int,
    candidates: Callable[[], Candidates],
    new_capture: NewCapture,
    tune: bool = True,
) -> FastPathReport:
    """`model` must be on the plain path with no call running.

    Without `tune`, every start picks the same tilings, and no step has a piggyback: both change the rounding.
    """
    report = FastPathReport()
    plain = trial(model, model.runner)  # outside every `try`, so that its faults are not blamed on the kernels
    if not all(result.isfinite().all() for result in plain):
        message = f"{model.info.name} gives numbers that are not finite, even on the plain path. Check its weights."
        raise DuplexError("invalid_model", message)

    offered: Candidates = {}
    with _dropped_on_failure(report, "the Triton kernels"):
        offered = candidates()
    proven = _prove_kernels(KernelChecks(model.network, model.memory, weight_bits), offered, report)
    if not tune:
        proven = {operator: kernels[:1] for operator, kernels in proven.items()}
    if proven:
        _install(model, proven, new_capture, plain, report, piggybacks=tune)

    notices = [f"Not using {', '.join(parts)}: {problem}" for problem, parts in report.problems.items()]
    if model.info.path == "plain" or "paged_attention" not in proven:
        sessions = min(model.capacity.sessions, PLAIN_PATH_SESSIONS)
        model.capacity = dataclasses.replace(model.capacity, sessions=sessions)
        notices.append(f"Serving at most {sessions} calls, with plain attention.")
    model.info = dataclasses.replace(model.info, notice=" ".join(filter(None, [model.info.notice, *notices])) or None)
    return report


def _prove_kernels(checks: KernelChecks, offered: Candidates, report: FastPathReport) -> Candidates:
    """The candidates that agree with their twins, for each operator that has any."""
    skipped = {name.strip() for name in os.environ.get(SKIP_VARIABLE, "").split(",")} - {""}
    if unknown := skipped - set(Kernels._fields):
        message = f"{SKIP_VARIABLE} names {min(unknown)!r}. The kernels are: {', '.join(Kernels._fields)}."
        raise DuplexError("invalid_option", message)

    proven: Candidates = {}
    for operator in [name for name in checks.operators if name in offered]:
        problem: str = f"named in {SKIP_VARIABLE}."
        failure: BaseException | None = None
        for kernel in [] if operator in skipped else offered[operator]:
            try:
                verdict = checks.judge(operator, kernel)
            except KernelError as error:
                failure = error.__cause__ or error
                _require_live_gpu(operator, failure)
                problem = _explain(failure)
                log.info("Leaving out one tiling of %s: %s", operator, problem)
                continue
            if verdict.passed or operator not in proven:
                report.kernels[operator] = verdict
            if verdict.passed:
                proven.setdefault(operator, []).append(kernel)
            else:
                problem, failure = _difference(verdict), None
                log.info("Leaving out one tiling of %s: %s", operator, problem)
        if operator not in proven:
            report.drop(operator, problem, failure)
    return proven


def _install(
    model: PersonaPlex,
    proven: Candidates,
    new_capture: NewCapture,
    plain: list[Tensor],
    report: FastPathReport,
    piggybacks: bool,
) -> None:
    """Give the model the fastest runner whose whole steps are right."""

    def compare(case: str, got: list[Tensor], wanted: list[Tensor], tolerance: float) -> None:
        report.steps.append(verdict := Verdict(case, largest_error(got, wanted), tolerance))
        if not verdict.passed:
            raise _Disagreement(_difference(verdict))

    ops = PLAIN._replace(**{operator: kernels[0] for operator, kernels in proven.items()})
    can_capture = "paged_attention" in proven  # its twin reads the page tables on the host
    if can_capture:
        with _dropped_on_failure(report, "CUDA graphs"):
            can_capture = False
            ops = choose_tilings(ops, proven, partial(step_seconds, model, new_capture), report)
            can_capture = True

    # Padding to the same sizes makes the two runners' arithmetic the same, and limits the shapes that get compiled.
    sizes = bucket_sizes(model.capacity.sessions) if "paged_attention" in proven else []
    tight = tolerance_for(model)
    loose = tight if model.memory.cache.format == Float(torch.float32) else LOOSE_TOLERANCE
    with _dropped_on_failure(report, "the Triton kernels"):
        runner = Runner(model.network, model.memory, ops, None, sizes)
        eager = trial(model, runner)
        compare("kernels against the plain path", eager, plain, loose)
        model.runner, model.info = runner, dataclasses.replace(model.info, path="triton")
    if can_capture and model.info.path == "triton":
        with _dropped_on_failure(report, "CUDA graphs"):
            runner = Runner(model.network, model.memory, ops, new_capture(), sizes)
            replayed = trial(model, runner)
            compare("graphs against kernels", replayed, eager, tight)
            compare("kernels and graphs against the plain path", replayed, plain, loose)
            model.runner, model.info = runner, dataclasses.replace(model.info, path="triton+graphs")
    if model.info.path == "triton+graphs" and piggybacks and model.capacity.sessions > 1:
        with _dropped_on_failure(report, "piggybacks"):
            apart = piggyback_trial(model, None)
            runner.add_piggybacks(rooms := piggyback_sizes(model.capacity))
            runner.piggybacks = ()  # until each has proved itself
            for room in rooms:
                compare(f"a piggyback of {room.frames} frames", piggyback_trial(model, room), apart, loose)
            runner.piggybacks = rooms


def choose_tilings(
    ops: Kernels, proven: Candidates, seconds: Callable[[Kernels], float], report: FastPathReport
) -> Kernels:
    """Starting from `ops`, try each operator's other candidates in turn, and keep those that make a step quicker."""
    alternatives: list[tuple[str, int, Kernel]] = [
        (operator, index, kernel) for operator, kernels in proven.items() for index, kernel in enumerate(kernels)
    ]
    best = seconds(ops) if len(alternatives) > len(proven) else math.nan
    for operator, index, kernel in alternatives:
        if index:
            report.tilings.setdefault(operator, 0)
            changed = ops._replace(**{operator: kernel})
            if (taken := seconds(changed)) < WORTH_SWITCHING * best:
                ops, best, report.tilings[operator] = changed, taken, index
    return ops


class _Disagreement(Exception):
    """A comparison of whole steps failed."""


@contextlib.contextmanager
def _dropped_on_failure(report: FastPathReport, part: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except _Disagreement as disagreement:
        report.drop(part, str(disagreement))
    except Exception as failure:
        _require_live_gpu(part, failure)
        report.drop(part, _explain(failure), failure)


def _difference(verdict: Verdict) -> str:
    return f"an error of {verdict.error:.3g}, past {verdict.tolerance:.3g}, for {verdict.case}. {REPORT_IT}"


def _explain(failure: BaseException) -> str:
    text = f"{failure} {getattr(failure, 'stderr', None) or ''}".strip()  # a compiler says why on stderr
    advice = next((advice for symptom, advice in ADVICE.items() if symptom in text), None)
    if advice is None and type(failure).__name__ == "CalledProcessError":  # Triton did not keep the compiler's output
        return f"the C compiler failed. {ADVICE['Python.h']}"
    last_line = text.splitlines()[-1][-200:].rstrip(".") if text else ""
    return f"{type(failure).__name__}: {last_line}. {advice or REPORT_IT}"


def _require_live_gpu(part: str, failure: BaseException) -> None:
    """After a fault such as a bad address, CUDA refuses all work in this process, so no fallback is possible."""
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        log.error("CUDA stopped while checking %s", part, exc_info=failure)
        skip = part if part in Kernels._fields else ",".join(Kernels._fields)
        message = f"CUDA stopped while checking {part}. To start without it, set {SKIP_VARIABLE}={skip}. {REPORT_IT}"
        raise DuplexError("engine_failed", message) from failure
