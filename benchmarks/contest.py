"""Run one workload: find each contestant's cheapest passing setting, then time and score it."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sklearn
from threadpoolctl import threadpool_limits

from benchmarks.contestants import OURS
from benchmarks.contestants.entry import Entry
from benchmarks.records import Record
from benchmarks.scoring import Reference, Score, lasso_suspects, reference
from benchmarks.timing import BURST_SECONDS, Call, best_times, burst, timed
from benchmarks.workloads import Workload

SCORED_DATASETS = 256
SMALL_SAMPLE = 32
SUSPECTS = 8
# Loops and iterative peers are timed on as many datasets as take about this long.
SAMPLE_SECONDS = 0.3
# A peer that is near enough to finishing in that time runs the whole batch.
WHOLE_BATCH_SECONDS = 1.5
# A search for a passing setting is given up once one try on the sample takes this long.
SEARCH_SECONDS = 2.0
# On an accelerator the batch grows until it fills the card or a call takes this long.
FILLED_SECONDS = 1.0
FINAL_ROUNDS = 3


class Contest:
    """One workload's data, and its float64 truth on a seeded random sample."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.problem = workload.generate()
        self.order = np.random.default_rng(0).permutation(self.problem.batch_shape[0])
        self.truth = cache(self._truth)
        self.copies = 1
        if jax.default_backend() != "cpu":
            self.copies = workload.copies_to_fill(jax.devices()[0].memory_stats()["bytes_limit"])

    def run(self, peers: Sequence[Entry], deadline: float) -> Record:
        """Measure jaxmap and the peers, starting no peer after `deadline`."""
        records: list[Record] = []
        finalists: list[tuple[Record, Entry, Call]] = []
        for entry in (*OURS, *peers):
            if entry.prior != self.workload.prior or self.workload.layout not in entry.layouts:
                continue
            record: Record = {"peer": entry.peer}
            records.append(record)
            if find_spec(entry.module) is None:
                record["skipped"] = "not installed"
            elif entry not in OURS and time.monotonic() > deadline:
                record["skipped"] = "out of time"
            elif (call := self._attempt(entry, record)) and (entry in OURS or record["passed"]):
                # Keeping only jaxmap and the fastest peer frees the other peers' inputs.
                rivals = sorted([*finalists[1:], (record, entry, call)], key=_slowness)
                finalists = [*finalists[:1], rivals[0]]

        # The headline ratio comes from these two, so they take more turns, one after the other.
        for _ in range(FINAL_ROUNDS):
            for record, entry, call in finalists:
                with _best_conditions(entry):
                    record["times"] += burst(call)
        finalists.clear()
        return {
            **asdict(self.workload),
            "read_seconds": self._read_seconds(),
            "results": [self._summarise(record) for record in records],
        }

    def _attempt(self, entry: Entry, record: Record) -> Call | None:
        try:
            with _best_conditions(entry):
                return self._measure(entry, record)
        except Exception as error:  # a broken peer is a result; a broken jaxmap is a bug
            if entry in OURS:
                raise
            record["skipped"] = f"failed with {error!r:.160}"
            return None

    def _measure(self, entry: Entry, record: Record) -> Call:
        total = len(self.order)
        sample = SMALL_SAMPLE if entry.small_sample else SCORED_DATASETS
        scored = min(total, max(1, sample // self.workload.targets))
        settings, count = entry.settings, total
        if entry.looped or len(settings) > 1:
            settings, seconds_each = self._search(entry, scored)
            if seconds_each * total > WHOLE_BATCH_SECONDS:
                count = min(total, max(scored, int(SAMPLE_SECONDS / seconds_each)))

        problem = self.problem if count == total else self.problem.take(self.order[:count])
        sampled = self.order[:scored] if count == total else np.arange(scored)
        for setting in settings:  # what passed on the sample may still fail on a rare dataset
            call = entry.prepare(problem, setting)
            first_seconds, result = timed(call)
            coef = entry.collect(result).reshape(*problem.batch_shape, -1)
            scores = [self.truth(scored).score(coef[sampled])]
            if problem.prior == "laplace" and count > scored:
                worst = lasso_suspects(problem, coef, SUSPECTS)
                scores.append(reference(problem.take(worst)).score(coef[worst]))
            if all(score.passed for score in scores) or first_seconds > SEARCH_SECONDS:
                break
        # A long call that compiled nothing is its own measurement; a finalist is timed again.
        long_and_warm = first_seconds > BURST_SECONDS and not entry.on_device
        times = [first_seconds] if long_and_warm else burst(call)
        if entry.on_device and setting is None:  # a search would have compiled it already
            record["compile_seconds"] = max(0.0, first_seconds - min(times))
        if entry in OURS:
            record["converged_share"] = float(np.mean(result.converged))

        copies = min(self.copies, int(FILLED_SECONDS / min(times)))
        if entry.on_device and copies > 1:
            problem = problem.repeat(copies)
            call = entry.prepare(problem, setting)
            timed(call)
            times = burst(call)
        record |= {"method": entry.method.format(setting), "timed_datasets": problem.datasets}
        record |= {"times": times, **_verdict(scores)}
        return call

    def _search(self, entry: Entry, scored: int) -> tuple[Sequence[Any], float]:
        """The settings still worth trying after the sample, and the first one's time a dataset."""
        sample = self.problem.take(self.order[:scored])
        timed(entry.prepare(sample, entry.settings[0]))  # compile
        for rung, setting in enumerate(entry.settings):
            seconds, result = timed(entry.prepare(sample, setting))
            if self.truth(scored).score(entry.collect(result)).passed:
                return entry.settings[rung:], seconds / scored
            if seconds > SEARCH_SECONDS:
                break
        return [setting], seconds / scored

    def _truth(self, scored: int) -> Reference:
        return reference(self.problem.take(self.order[:scored]))

    def _read_seconds(self) -> float:
        """The time to read the inputs once: the faster of a JAX sum and a BLAS product."""
        on_device = jax.tree.leaves(self.problem.repeat(self.copies).arrays)
        on_host = [x.reshape(len(x), -1) for x in jax.tree.leaves(self.problem.arrays) if x.ndim]
        device, host = best_times(
            partial(_sum_each, on_device), lambda: [rows @ rows[0] for rows in on_host], rounds=1
        )
        return min(device / self.copies, host)

    def _summarise(self, record: Record) -> Record:
        """Add the times, scaled to the workload's own number of datasets."""
        if "skipped" in record:
            return record
        times, factor = record.pop("times"), self.workload.datasets / record["timed_datasets"]
        summary = {"seconds": min(times) * factor, "median_seconds": median(times) * factor}
        return record | summary | {"repeats": len(times)}


@jax.jit
def _sum_each(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.sum(array) for array in arrays]


def _slowness(finalist: tuple[Record, Entry, Call]) -> float:
    return min(finalist[0]["times"]) / finalist[0]["timed_datasets"]


def _verdict(scores: list[Score]) -> Record:
    return {
        "passed": all(score.passed for score in scores),
        "scored_datasets": sum(score.error.size for score in scores),
        "wrong_datasets": sum(int(np.sum(~score.right)) for score in scores),
        "worst_error": float(np.max([score.error.max() for score in scores])),
        "missed_zeros": sum(int(np.sum(score.missed_zeros)) for score in scores),
    }


@contextmanager
def _best_conditions(entry: Entry) -> Iterator[None]:
    """No input checks, no warnings from loose tolerances, and one BLAS thread for small calls."""
    with (
        warnings.catch_warnings(action="default" if entry in OURS else "ignore"),
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
        threadpool_limits(1 if entry.looped else None, user_api="blas"),
    ):
        yield
