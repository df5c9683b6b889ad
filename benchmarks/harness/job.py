"""A job is some data, the solvers that are timed on them, and a check of their answers."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import jaxmap as jm
from benchmarks.harness.checks import Check
from benchmarks.harness.timing import Call

Arrays = Mapping[str, Any]
Resize = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]


def one_dataset_fewer(each: Arrays, shared: Arrays) -> tuple[Arrays, Arrays]:
    return {name: array[:-1] for name, array in each.items()}, shared


@dataclass(frozen=True)
class Solver:
    """One way of doing a job. docs/benchmarks.md describes the fields."""

    name: str
    solve: Callable[..., Any]
    method: str = ""
    _: KW_ONLY
    needs: str = ""
    convert: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    read: Callable[[Any], Any] = np.asarray
    settings: Sequence[Any] = ()
    loop: bool = False
    sample: int | None = None
    on_device: bool = False
    baseline: bool = False

    @contextmanager
    def at_its_best(self) -> Iterator[None]:
        """Import the library, and spare it warnings, needless threads and checks of its input."""
        if self.needs:
            import_module(self.needs)
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            if self.loop:
                stack.enter_context(threadpool_limits(1, user_api="blas"))
            if sklearn := sys.modules.get("sklearn"):
                unchecked = {"assume_finite": True, "skip_parameter_validation": True}
                stack.enter_context(sklearn.config_context(**unchecked))
            yield

    def bind(self, each: Arrays, shared: Arrays, setting: Any) -> Call:
        """Convert the arrays to the solver's own types, and return the call to time."""
        chosen = {"setting": setting} if self.settings else {}
        solve = partial(self.solve, **self._converted(shared), **chosen)
        if not self.loop:
            return partial(solve, **self._converted(each))
        rows = zip(*each.values(), strict=True)
        datasets = [self._converted(dict(zip(each, row, strict=True))) for row in rows]
        return lambda: [solve(**dataset) for dataset in datasets]

    def answer(self, result: Any) -> Any:
        """The result of a bound call, in the form that the job's check takes."""
        return np.array([self.read(one) for one in result]) if self.loop else self.read(result)

    def _converted(self, arrays: Arrays) -> Arrays:
        return {k: self.convert[k](v) if k in self.convert else v for k, v in arrays.items()}


@dataclass(frozen=True)
class Job:
    """A task for several solvers. docs/benchmarks.md describes the fields."""

    title: str
    _: KW_ONLY
    ours: Solver
    check: Check
    peers: Sequence[Solver] = ()
    each: Arrays = field(default_factory=dict)
    shared: Arrays = field(default_factory=dict)
    copies: int = 1  # how many repeats of `each` the accelerator has room for
    fresh: bool = True  # false where the solvers cannot be sent to another process
    resize: Resize = one_dataset_fewer  # from `each` and `shared`, those of the next call

    def __post_init__(self) -> None:
        lengths = {name: len(array) for name, array in self.each.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The arrays in `each` differ in their number of datasets: {lengths}.")

    @property
    def datasets(self) -> int:
        return max(map(len, self.each.values()), default=1)

    def first(self, count: int) -> Arrays:
        return {name: array[:count] for name, array in self.each.items()}


def coefficients(fit: jm.Fit) -> np.ndarray:
    """A fit's coefficients, with NaN for each flagged dataset."""
    return np.where(np.asarray(fit.converged)[..., None], fit.coef, np.nan)


def ours(solve: Callable[..., Any], read: Callable[[Any], Any] = coefficients) -> Solver:
    """jaxmap's solver: it gets JAX arrays when warm, and NumPy arrays in a fresh process."""
    return Solver("jaxmap", solve, read=read, on_device=True)
