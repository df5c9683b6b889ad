"""Write results as JSON and Markdown, with the versions and hardware that produced them."""

import argparse
import json
import os
import platform
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import jax

Record = dict[str, Any]

PACKAGES = {"jaxmap", "jax", "jaxlib", "optax", "numpy", "scipy", "scikit-learn", "spams-bin"}
PACKAGES |= {"torch", "celer", "skglm", "himalaya", "jaxopt", "glum", "nilearn", "statsmodels"}
PACKAGES |= {"polars", "polars-ds", "xarray"}


def command_line(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, not a measurement")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for results")
    return parser


def environment() -> Record:
    """The date, hardware and package versions of this run."""
    installed = {package.name: package.version for package in distributions()}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "system": platform.platform(),
        "cpu": _processor(),
        "cores": len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count(),
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def save(stem: Path, results: Record, *sections: str) -> None:
    """Write `stem.json` and `stem.md`, and print the latter."""
    machine = environment()
    caption = "{cpu}, {cores} cores; JAX {versions[jax]} on {device}; Python {python}; {date}."
    text = "\n\n".join([caption.format(**machine), *filter(None, sections)])
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps({"environment": machine, **results}, indent=1))
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\n\nSaved as {stem}.json and {stem}.md")


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
