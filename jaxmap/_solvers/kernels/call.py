"""The kernels as a solver of the cascade, and as the linear algebra of derivatives and spreads."""

from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxmap._batching.chunks import Chunking
from jaxmap._batching.platform import Platform
from jaxmap._batching.stages import batch_shape
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._solvers.kernels import cuda, library, plan

# All of them. Tests lower this, since a later rung would hide one that finishes nothing.
MOST_RUNGS = 6
_AVX2_BYTES = 32
# Beyond this many columns, the datasets that fill the widest registers would crowd the cache.
_WIDEST_FULLY_ABREAST = 30
# Columns are counted in floats, which hold whole numbers up to this.
_MOST_COLUMNS = 2**24
# A team of threads has a dataset to itself. A larger one is better spread over the card by XLA.
_LARGEST_CUDA_DESIGN = 2**17
_LARGEST_CUDA_SYSTEM = 128


def obstacle(problem: Problem, options: Options) -> str | None:
    """Why the kernels cannot serve this batch on the platform of `options`, if they cannot."""
    n, p = problem.X.shape[-2:]
    if not problem.penalty.scales:
        return "they take a prior's scales, and not a cov or a precision"
    if options.platform.exporting:
        return "an exported program must run where jaxmap is not installed"
    if library.library() is None:
        return "jaxmap was installed without them; install it again with a C++17 compiler at hand"
    if sum(size > 1 for size in batch_shape(problem, problem.rank)) > plan.MOST_AXES:
        return f"the batch has more than {plan.MOST_AXES} axes"
    if p > _MOST_COLUMNS:
        return f"X has more than {_MOST_COLUMNS:,} columns"
    if options.platform.name == "cpu":
        return None
    if options.platform.name != "cuda":
        return "they run only on CPUs and with CUDA"
    if options.method != "kernel" and (
        n * p > _LARGEST_CUDA_DESIGN or min(n, p) > _LARGEST_CUDA_SYSTEM
    ):
        return "the datasets are too large for one team of threads each"
    return cuda.obstacle(_known_answer)


def _known_answer() -> tuple[Array, list[float]]:
    """What the CUDA kernels make of a small lasso, and what they should."""
    X = np.array([[[2, 0], [0, 1], [0, 0]]], np.float32)
    y = np.array([[5, 0.5, 7]], np.float32)
    one = np.ones((1, 1), np.float32)
    inputs = {"X": X, "y": y, "loc": 0 * one, "noise": one[0], "laplace_scale": one}
    options = Options(Chunking(None, on_cpu=False), platform=Platform("cuda"))
    run = jax.jit(lambda inputs: _call(inputs, options, (1,))[0][0])
    return run(jax.device_put(inputs, cuda.card())), [2.25, 0.0]


def _inputs(problem: Problem) -> dict[str, Array | None]:
    penalty = problem.penalty
    return {
        "X": problem.X,
        "weights": problem.weights,
        "y": problem.target.y,
        "loc": problem.target.loc,
        "noise": penalty.noise,
        "gaussian_scale": penalty.gaussian_scale,
        "laplace_scale": penalty.laplace_scale,
    }


def _instruction_set(shape: plan.Shape) -> np.int64:
    # A row that fits the narrower registers would only waste the wider ones.
    narrow = shape.p * (4 << shape.doubles) <= _AVX2_BYTES
    narrow |= shape.abreast > 0 and shape.p > _WIDEST_FULLY_ABREAST
    return np.int64(min(library.instruction_set(), library.AVX2 if narrow else library.AVX512))


def _call(
    given: dict[str, Any],
    options: Options,
    batch: tuple[int, ...],
    previous: Solution | None = None,
    along_path: bool = False,
) -> list[Array]:
    inputs = {name: given[name] for name in plan.INPUTS if given.get(name) is not None}
    (n, p), dtype = inputs["X"].shape[-2:], inputs["X"].dtype
    results = Solution.shapes(batch, p, dtype)._asdict()
    if "tilt" in inputs:
        results["residual"] = ShapeDtypeStruct((*batch, n), dtype)
    return _launch(inputs, results, options, previous, along_path)


def _launch(
    inputs: dict[str, Array],
    results: dict[str, ShapeDtypeStruct],
    options: Options,
    previous: Solution | None = None,
    along_path: bool = False,
) -> list[Array]:
    on_cpu = options.platform.name == "cpu"
    hardware = plan.CPU if on_cpu else plan.CUDA
    job = plan.make_plan(inputs | results, options, hardware, previous is not None, along_path)
    shapes = list(results.values())
    attributes: dict[str, Any] = {"plan": job.encoded()}
    if on_cpu:
        target, attributes["instruction_set"] = "jaxmap_cpu", _instruction_set(job.shape)
        attributes["most_rungs"] = np.int64(MOST_RUNGS)
    else:
        target, (attributes["launches"], scratch) = cuda.TARGET, cuda.launches(job)
        shapes.append(scratch)
    answers = list(previous or ())
    aliases = {len(inputs) + k: k for k in range(len(answers))}
    call = jax.ffi.ffi_call(target, shapes, input_output_aliases=aliases)
    return list(call(*inputs.values(), *answers, **attributes)[: len(results)])


def solve(problem: Problem, options: Options, previous: Solution | None) -> Solution:
    """Finish every dataset, or those that `previous` left unfinished."""
    inputs = _inputs(problem) | {"tol": problem.target.tol}
    if problem.penalty.is_sparse:
        inputs |= {"init": problem.target.init, "max_steps": problem.target.max_steps}
    batch = batch_shape(problem, problem.rank)
    return Solution(*_call(inputs, options, batch, previous, problem.path is not None))


def solve_tilted(
    problem: Problem, options: Options, tilt: Array, intercept_tilt: Array
) -> tuple[Array, Array, Array]:
    """The weighted residual, coefficients and intercept of a ridge fit with a linear term."""
    inputs = _inputs(problem) | {"tilt": tilt, "intercept_tilt": intercept_tilt}
    coef, intercept, *_, residual = _call(inputs, options, batch_shape(inputs, problem.rank))
    return residual, coef, intercept


def triangulates(rows: Array, platform: Platform) -> bool:
    """Whether `triangles` serves these rows. It needs twice their digits, at a CPU's price."""
    fits = rows.dtype == np.float32 and rows.size > 0 and rows.ndim - 2 <= plan.MOST_AXES
    return fits and platform == Platform("cpu") and library.library() is not None


def triangles(rows: Array, inverted: bool) -> list[Array]:
    """The R of each matrix's `Q R`, with no negative pivot; and its inverse, if that is wanted."""
    square = ShapeDtypeStruct((*rows.shape[:-2], rows.shape[-1], rows.shape[-1]), rows.dtype)
    results = {"upper": square} | ({"inverse": square} if inverted else {})
    options = Options(Chunking(None, on_cpu=True), platform=Platform("cpu"))
    return _launch({"X": rows}, results, options)
