"""The speed results as Markdown."""

from benchmarks.records import Record, markdown_table

MAIN_PEERS = {"gaussian": "numpy", "laplace": "spams"}


def fastest_peers(workload: Record) -> dict[str, Record]:
    """Each peer's fastest passing result, fastest first."""
    passing = [result for result in workload["results"][1:] if result.get("passed")]
    best: dict[str, Record] = {}
    for result in sorted(passing, key=lambda result: result["seconds"]):
        best.setdefault(result["peer"], result)
    return best


def summary_table(workloads: dict[str, Record]) -> str:
    header = ["workload", "datasets × n × p", "jaxmap", "compile", "over reading once"]
    header += ["NumPy or SPAMS", "plain JAX", "fastest other peer"]
    return markdown_table(header, (_summary(*item) for item in workloads.items()))


def detail_table(workloads: dict[str, Record]) -> str:
    header = ["workload", "library", "method", "time", "over ours", "timed on", "scored on"]
    rows = (
        _detail(name, result, workload["results"][0])
        for name, workload in workloads.items()
        for result in workload["results"]
        if "skipped" not in result
    )
    return markdown_table([*header, "worst error", "promise"], rows)


def skipped_list(workloads: dict[str, Record]) -> str:
    skipped: dict[str, dict[str, None]] = {}
    for name, workload in workloads.items():
        for result in workload["results"]:
            if "skipped" in result:
                skipped.setdefault("{peer} skipped, {skipped}".format(**result), {})[name] = None
    return "\n".join(f"- {reason}: {', '.join(names)}" for reason, names in skipped.items())


def _summary(name: str, workload: Record) -> list[str]:
    ours, peers = workload["results"][0], fastest_peers(workload)
    named, plain = peers.pop(MAIN_PEERS[workload["prior"]], None), peers.pop("jax", None)
    other = next(iter(peers.values()), None)
    return [
        name,
        "{datasets} × {n} × {p}".format(**workload),
        _milliseconds(ours["seconds"]) + ("" if ours["passed"] else " (wrong)"),
        f"{ours['compile_seconds']:.2f} s",
        f"{ours['seconds'] / workload['read_seconds']:.1f}×",
        _ratio(named, ours),
        _ratio(plain, ours),
        f"{_ratio(other, ours)}, {other['peer']}" if other else "–",
    ]


def _detail(name: str, result: Record, ours: Record) -> list[object]:
    verdict = "met" if result["passed"] else f"missed on {result['wrong_datasets']}"
    if result.get("converged_share", 1) < 1:
        verdict += f"; {1 - result['converged_share']:.3%} flagged"
    return [
        name,
        result["peer"],
        result["method"],
        _milliseconds(result["seconds"]),
        _ratio(result, ours),
        result["timed_datasets"],
        result["scored_datasets"],
        f"{result['worst_error']:.0e}",
        verdict,
    ]


def _ratio(result: Record | None, ours: Record) -> str:
    return f"{result['seconds'] / ours['seconds']:.2f}×" if result else "–"


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 1}f} ms"
