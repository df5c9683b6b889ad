"""Every job's results go in one kind of table."""

from collections.abc import Iterator

from benchmarks.harness.measure import Measurement, Result
from benchmarks.records import markdown_table

HEADER = (
    "job",
    "solver",
    "warm",
    "ratio",
    "fresh",
    "ratio",
    "next",
    "memory",
    "timed on",
    "answer",
)
LEGEND = (
    "Warm is the shortest of repeated calls, on each library's own arrays. Fresh is the first call "
    "in a new process, from NumPy arrays, and memory is that process's peak. Next is its second "
    "call, on arrays of another size. A ratio is the peer's time over jaxmap's. Times are scaled "
    "to the whole batch from the share that was timed."
)


def table(*measurements: Measurement) -> str:
    """A Markdown table, with a row for each solver of each job."""
    return markdown_table(HEADER, (row for one in measurements for row in _rows(one)))


def _rows(measurement: Measurement) -> Iterator[list[str]]:
    own = measurement.results[0]
    for result in measurement.results:
        peer = result is not own
        yield [
            "" if peer else measurement.title,
            ", ".join(filter(None, [result.solver, result.method])),
            _milliseconds(result.warm_seconds),
            _ratio(result.warm_seconds, own.warm_seconds) if peer else "",
            _milliseconds(result.fresh_seconds),
            _ratio(result.fresh_seconds, own.fresh_seconds) if peer else "",
            _milliseconds(result.next_seconds),
            f"{result.peak_bytes / 2**30:.2f} GiB" if result.peak_bytes else "",
            f"{_figure(100 * result.share_timed)}%" if result.share_timed != 1 else "",
            _answer(result, own).replace("|", "\\|"),
        ]


def _answer(result: Result, own: Result) -> str:
    if result.outcome == "unchecked":
        ratio = _ratio(own.warm_seconds, result.warm_seconds)
        return f"a baseline: jaxmap takes {ratio} as long" if ratio else "a baseline"
    return ": ".join(filter(None, [result.outcome, result.note]))


def _milliseconds(seconds: float | None) -> str:
    return f"{_figure(1e3 * seconds)} ms" if seconds else ""


def _ratio(seconds: float | None, other: float | None) -> str:
    return f"{_figure(seconds / other)}×" if seconds and other else ""


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
