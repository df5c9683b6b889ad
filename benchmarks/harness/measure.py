"""Run one job: find each solver's cheapest setting that gives a right answer, and time it."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.checks import Verdict
from benchmarks.harness.fresh import first_call
from benchmarks.harness.job import Job, Solver, one_dataset_fewer
from benchmarks.harness.timing import Call, shortest, timed

# A solver with a `sample` runs the whole batch if that takes no longer than this,
WHOLE_BATCH_SECONDS = 1.5
# and otherwise as many datasets as take about this long.
PART_SECONDS = 0.3
# A call that takes longer ends a search for a setting, and takes no further turns.
SLOW_SECONDS = 2.0
# In a first call that takes longer, compiling hardly counts, so it serves as the warm one too.
LONG_SECONDS = 60.0
# On an accelerator the batch grows until it fills the card or a call takes this long.
FILLED_SECONDS = 1.0
# jaxmap compiles heavy steps beside its calls, and they take over after about this many.
WARMING_CALLS = 32
FINAL_TURNS = 3
LOOP_SAMPLE = 32


class Options(NamedTuple):
    tiny: bool = False  # one warm call each: a smoke test, not a measurement
    fresh: bool = True
    peers: Collection[str] | None = None  # None is all of them
    deadline: float = math.inf  # by `time.monotonic`; no peer or fresh process starts after it


@dataclass
class Result:
    """What one solver did. Its times are for the whole batch, and None unless it was right."""

    solver: str
    method: str
    baseline: bool
    outcome: str = "skipped"  # or right, wrong, failed; a baseline's is unchecked
    note: str = ""
    share_timed: float = 1.0
    warm_seconds: float | None = None
    fresh_seconds: float | None = None
    next_seconds: float | None = None
    peak_bytes: int | None = None


@dataclass
class Measurement:
    """A job's results, with jaxmap's first."""

    title: str
    results: list[Result] = field(default_factory=list)


class _Trial(NamedTuple):
    datasets: int
    setting: Any
    call: Call
    seconds: float
    verdict: Verdict
    is_warm: bool  # whether the solver has timed a burst of calls itself


class _Finalist(NamedTuple):
    result: Result
    solver: Solver
    call: Call


def measure(job: Job, options: Options = Options()) -> Measurement:  # noqa: B008 (it is immutable)
    """Time jaxmap and the peers. An error in a peer is a result, and one in jaxmap is raised."""
    measurement, own, rivals = Measurement(job.title), [], []
    wanted = (
        p for p in job.peers if p.baseline or options.peers is None or p.name in options.peers
    )
    for solver in (job.ours, *wanted):
        result = Result(solver.name, solver.method.replace("{}", "…"), solver.baseline)
        measurement.results.append(result)
        if solver is job.ours:
            own = _measure(job, solver, options, result)
        elif time.monotonic() > options.deadline:
            result.note = "out of time"
        else:
            try:
                rivals += _measure(job, solver, options, result)
            except Exception as error:
                _record_failure(result, error)
        # Keeping only the fastest peer frees the others' inputs.
        rivals = sorted(rivals, key=lambda f: (f.solver.baseline, f.result.warm_seconds))[:1]

    # The headline ratio comes from these two, so they take turns, and a slow spell hits both.
    for result, solver, call in (own + rivals) * (0 if options.tiny else FINAL_TURNS):
        if (best := result.warm_seconds) and best * result.share_timed < SLOW_SECONDS:
            with solver.at_its_best():
                result.warm_seconds = min(best, shortest(call) / result.share_timed)
    return measurement


def _measure(job: Job, solver: Solver, options: Options, result: Result) -> list[_Finalist]:
    """Fill in the result, and return the solver as a finalist if it is right and can take turns."""
    with solver.at_its_best():
        trial = _search(job, solver)
        setting, share = trial.setting, trial.datasets / job.datasets
        result.method = solver.method.replace("{}", str(setting))
        result.outcome, result.note = "wrong", trial.verdict.note
        if not trial.verdict.right:
            return []
        least = WARMING_CALLS if solver is job.ours else 1
        warm = (
            (lambda call: timed(call).seconds) if options.tiny else partial(shortest, least=least)
        )
        call, seconds = trial.call, trial.seconds
        seconds = seconds if seconds > LONG_SECONDS or trial.is_warm else warm(call)

    if options.fresh and job.fresh and not solver.baseline and time.monotonic() < options.deadline:
        # Only what compiles waits again for another size.
        may_compile = solver is job.ours or solver.on_device
        has_another = share == 1 and (job.datasets > 1 or job.resize is not one_dataset_fewer)
        resize = job.resize if may_compile and has_another else None
        first = first_call(solver, job.first(trial.datasets), job.shared, setting, resize)
        if not (verdict := _judge(job, first.answer, trial.datasets)).right:
            result.note = f"{verdict.note}, in a fresh process"
            return []
        # The datasets that were left out would have found everything compiled.
        result.fresh_seconds = first.seconds + seconds * (1 / share - 1)
        result.next_seconds = first.next_seconds
        result.peak_bytes = first.peak_bytes if share == 1 else None

    if solver.on_device and (copies := min(job.copies, int(FILLED_SECONDS / seconds))) > 1:
        with solver.at_its_best():
            timed(call := _bind(job, solver, trial.datasets, setting, copies))
            seconds, share = warm(call), share * copies
    result.outcome = "unchecked" if solver.baseline else "right"
    result.warm_seconds, result.share_timed = seconds / share, share
    return [] if trial.is_warm else [_Finalist(result, solver, call)]


def _search(job: Job, solver: Solver) -> _Trial:
    """Try the settings on a sample, then on as many datasets as the solver has time for."""
    count, sample = job.datasets, solver.sample or (LOOP_SAMPLE if solver.loop else None)
    settings = list(solver.settings) or [None]
    if sample is None or sample >= count:
        return _first_right(job, solver, count, settings)
    trial = _first_right(job, solver, sample, settings)
    if not trial.verdict.right:
        return trial
    seconds_each = (trial if trial.is_warm else timed(trial.call)).seconds / sample
    if seconds_each * count > WHOLE_BATCH_SECONDS:
        count = int(PART_SECONDS / seconds_each)
    # What passed on the sample may still fail on a rare dataset.
    untried = settings[settings.index(trial.setting) :]
    return _first_right(job, solver, count, untried) if count > sample else trial


def _first_right(job: Job, solver: Solver, count: int, settings: Sequence[Any]) -> _Trial:
    """The first setting that gives a right answer, or the last one tried."""
    for tried, setting in enumerate(settings):
        first = timed(call := _bind(job, solver, count, setting))
        verdict = Verdict(True, "")
        if not solver.baseline:
            verdict = _judge(job, solver.answer(first.result), count)
        if verdict.right or (tried and first.seconds > SLOW_SECONDS):  # the first may compile
            break
    return _Trial(count, setting, call, first.seconds, verdict, first.first_seconds is not None)


def _judge(job: Job, answer: Any, count: int) -> Verdict:
    if job.each and np.shape(answer)[:1] != (count,):
        return Verdict(False, f"an answer of shape {np.shape(answer)} for {count:,} datasets")
    return job.check(answer)


def _bind(job: Job, solver: Solver, count: int, setting: Any, copies: int = 1) -> Call:
    each, shared = job.first(count), job.shared
    if solver.on_device:
        each, shared = jax.tree.map(jnp.asarray, (dict(each), dict(shared)))
    if copies > 1:  # on the device, since drawing a card's worth on the host would take minutes
        each = {k: jnp.tile(a, [copies] + [1] * (a.ndim - 1)) for k, a in each.items()}
    return solver.bind(each, shared, setting)


def _record_failure(result: Result, error: Exception) -> None:
    if isinstance(error, ModuleNotFoundError):
        result.outcome, result.note = "skipped", f"{error.name} is not installed"
    else:
        ending = " ".join(str(error).split())[-160:]
        result.outcome, result.note = "failed", f"{type(error).__name__}: {ending}"
