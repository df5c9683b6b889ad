"""The kernels as a solver of the cascade, and as the linear algebra of derivatives and spreads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxmap._batching.chunks import Chunking
from jaxmap._batching.platform import Platform
from jaxmap._batching.stages import batch_shape, count
from jaxmap._data.problem import Options, Problem, Solution, Target
from jaxmap._model.likelihoods.bernoulli import Bernoulli
from jaxmap._model.likelihoods.huber import Huber
from jaxmap._model.likelihoods.negative_binomial import NegativeBinomial
from jaxmap._model.likelihoods.poisson import Poisson
from jaxmap._model.priors.bounded import Box
from jaxmap._model.priors.group_laplace import Grouping
from jaxmap._model.priors.penalty import Penalty
from jaxmap._solvers.kernels import cuda, library, plan

# All of them. Tests lower this, since a later rung would hide one that finishes nothing.
MOST_RUNGS = 6
_AVX2_BYTES = 32
# Beyond this many columns, the datasets that fill the widest registers would crowd the cache.
_WIDEST_FULLY_ABREAST = 30
# Beyond this many columns, LAPACK's blocked QR is the faster.
_WIDEST_TRIANGLE = 128
# Columns are counted in floats, which hold whole numbers up to this.
_MOST_COLUMNS = 2**24
# A team of threads has a dataset to itself. A larger one is better spread over the card by XLA.
_LARGEST_CUDA_DESIGN = 2**17
_LARGEST_CUDA_SYSTEM = 128
# As `Likelihood` in `job.h`.
_LIKELIHOODS = {Huber: 1, Bernoulli: 2, Poisson: 3, NegativeBinomial: 3}
# Newton's method keeps copies of a group's designs. Larger ones repay XLA's loop instead.
_LARGEST_REWEIGHTED = 2**17


def serve(problem: Problem, options: Options) -> bool:
    """Whether the kernels serve this batch. If they were asked for and cannot, this raises."""
    if options.method not in ("auto", "kernel"):
        return False
    reason = _obstacle(problem, options)
    if reason and options.method == "kernel":
        raise ValueError(
            f"The kernels cannot serve this call, because {reason}. Use method='auto'."
        )
    return reason is None


def _obstacle(problem: Problem, options: Options) -> str | None:
    n, p = problem.X.shape[-2:]
    if not problem.penalty.scales:
        return "they take a prior's scales, and not a cov or a precision"
    if options.platform.exporting:
        return "an exported program must run where jaxmap is not installed"
    if sum(size > 1 for size in batch_shape(problem, problem.rank)) > plan.MOST_AXES:
        return f"the batch has more than {plan.MOST_AXES} axes"
    if p > _MOST_COLUMNS:
        return f"X has more than {_MOST_COLUMNS:,} columns"
    is_grouped, target = isinstance(problem.penalty.other, Grouping), problem.target
    if is_grouped and (target.tol is not None or target.max_steps is not None):
        return "for groups they take no tol or max_steps"
    entries = count(problem, problem.rank) * n * p
    if options.platform.name == "cpu":
        return library.obstacle(entries, warn=options.method == "auto")
    if is_grouped:
        return "for groups they run only on CPUs"
    if options.platform.name != "cuda":
        return "they run only on CPUs and with CUDA"
    if options.method != "kernel" and (
        n * p > _LARGEST_CUDA_DESIGN or min(n, p) > _LARGEST_CUDA_SYSTEM
    ):
        return "the datasets are too large for one team of threads each"
    return library.obstacle(entries, options.method == "auto") or cuda.obstacle(_known_answer)


def _known_answer() -> tuple[Array, list[float]]:
    """What the CUDA kernels make of a small lasso, and what they should."""
    given = [[[2, 0], [0, 1], [0, 0]]], [[5, 0.5, 7]], [[0]], [1], [[1]]
    X, y, loc, noise, scale = (jax.device_put(np.array(x, "f4"), cuda.card()) for x in given)
    problem = Problem(X, None, Penalty(noise, laplace_scale=scale), Target(y, loc))
    options = Options(Chunking(None, on_cpu=False), platform=Platform("cuda"))
    run = jax.jit(lambda problem: solve(problem, options, None).coef[0])
    return run(problem), [2.25, 0.0]


def _instruction_set(shape: plan.Shape) -> np.int64:
    # A row that fits the narrower registers would only waste the wider ones.
    doubles = shape.doubles or plan.SOLVERS[shape.method] in ("Bounded", "Groups")
    narrow = shape.p * (4 << doubles) <= _AVX2_BYTES
    narrow |= shape.abreast > 0 and shape.p > _WIDEST_FULLY_ABREAST
    narrow &= not (shape.likelihood or shape.window)  # which work along the rows
    return np.int64(min(library.instruction_set(), library.AVX2 if narrow else library.AVX512))


def _launch(
    inputs: dict[str, Array],
    results: dict[str, ShapeDtypeStruct],
    options: Options,
    previous: Solution | None = None,
    along_path: bool = False,
    likelihood: int = 0,
    windows: tuple[int, int] | None = None,
) -> list[Array]:
    on_cpu = options.platform.name == "cpu"
    hardware = plan.CPU if on_cpu else plan.CUDA
    job = plan.make_plan(
        inputs | results, options, hardware, previous is not None, along_path, likelihood
    )
    job = job.over_windows(*windows) if windows else job
    shapes = list(results.values())
    attributes: dict[str, Any] = {"plan": job.encoded()}
    if on_cpu:
        target, attributes["instruction_set"] = "jaxmap_cpu", _instruction_set(job.shape)
        attributes["most_rungs"] = np.int64(MOST_RUNGS)
    else:
        target, (attributes["launches"], scratch) = cuda.TARGET, cuda.launches(job)
        shapes.append(scratch)
    answers = jax.tree.leaves(previous)
    aliases = {len(inputs) + k: k for k in range(len(answers))}
    call = jax.ffi.ffi_call(target, shapes, input_output_aliases=aliases)
    return list(call(*inputs.values(), *answers, **attributes)[: len(results)])


def solve_with(
    more: dict[str, int], problem: Problem, options: Options, previous: Solution | None = None
) -> list[Array]:
    """The fields of a `Solution`, and then `more` results, which have these names and lengths."""
    (X, weights, penalty, target, *_), batch = problem, batch_shape(problem, problem.rank)
    given: dict[str, Any] = {"X": X, "weights": weights} | penalty._asdict() | target._asdict()
    if isinstance(penalty.other, Box):
        given |= penalty.other._asdict()
    elif isinstance(penalty.other, Grouping):
        labels = jnp.asarray(penalty.other.labels, X.dtype)
        given["labels"] = jax.lax.broadcast_to_rank(labels, X.ndim - 1)
    elif not penalty.is_sparse:
        given |= {"init": None, "max_steps": None}
    kind = 0
    if problem.observation is not None:
        likelihood, offset, sigma, unknown = problem.observation
        kind, parameters = _LIKELIHOODS[type(likelihood)], [*likelihood._arrays().values(), None]
        given |= {"offset": offset, "parameter": parameters[0], "sigma": sigma, "init": None}
        given |= {"sigma": unknown.scale, "sigma_dof": unknown.dof} if unknown else {}
    inputs = {name: given[name] for name in plan.INPUTS if given.get(name) is not None}
    floats, counts = ShapeDtypeStruct(batch, X.dtype), ShapeDtypeStruct(batch, np.int32)
    lengths = {"coef": X.shape[-1]} | more
    results = {name: floats.update(shape=(*batch, size)) for name, size in lengths.items()}
    results |= {"intercept": floats, "status": counts, "num_steps": counts, "optimality": floats}
    results |= {"sigma_found": floats} if kind else {}
    results = {name: results[name] for name in plan.OPERANDS if name in results}
    return _launch(inputs, results, options, previous, problem.path is not None and not kind, kind)


def solve(problem: Problem, options: Options, previous: Solution | None) -> Solution:
    """Finish every dataset, or those that `previous` left unfinished."""
    more = {} if problem.target.tilt is None else {"residual": problem.X.shape[-2]}
    return Solution(*solve_with(more, problem, options, previous))


def reweighs(problem: Problem, options: Options) -> bool:
    """Whether `reweighted` serves this batch, which has a likelihood."""
    (n, p), observation, target = problem.X.shape[-2:], problem.observation, problem.target
    assert observation is not None
    plain = target.tol is None and target.max_steps is None and target.init is None
    plain &= observation.unknown is None or not problem.penalty.is_sparse
    plain &= type(observation.likelihood) in _LIKELIHOODS and n * p <= _LARGEST_REWEIGHTED
    return plain and options.platform.name == "cpu" and serve(problem, options)


def reweighted(problem: Problem, options: Options, _: None) -> Solution:
    """Finish the datasets on which Newton's method needs no line search."""
    *found, noise = solve_with({}, problem, options)
    return Solution(*found)._replace(noise=noise)


def rolls(problem: Problem, options: Options) -> bool:
    """Whether `rolled` serves this batch, which has a Gaussian prior."""
    if options.platform.name == "cpu":
        return serve(problem, options)
    if options.method == "kernel":
        raise ValueError("The kernel for windows runs only on CPUs. Use method='auto'.")
    return False


def rolled(problem: Problem, options: Options, window: int, min_rows: int) -> dict[str, Array]:
    """The fits of the windows that end at each row, and their `num_rows`."""
    X, weights, penalty, target, *_ = problem
    inputs = {"X": X} | ({} if weights is None else {"weights": weights})
    inputs |= {"y": target.y, "loc": target.loc, "noise": penalty.noise}
    inputs["gaussian_scale"] = penalty.scales[0]
    rows = (*batch_shape(problem, problem.rank), X.shape[-2])
    floats, counts = ShapeDtypeStruct(rows, X.dtype), ShapeDtypeStruct(rows, np.int32)
    results = {"coef": floats.update(shape=(*rows, X.shape[-1])), "intercept": floats}
    results |= {"status": counts, "optimality": floats, "num_rows": counts}
    found = _launch(inputs, results, options, windows=(min(window, rows[-1]), min_rows))
    return dict(zip(results, found, strict=True))


def triangulates(rows: Array, platform: Platform) -> bool:
    """Whether `triangles` serves these rows."""
    fits = rows.dtype == np.float64 and rows.size > 0 and rows.shape[-1] <= _WIDEST_TRIANGLE
    fits &= rows.ndim - 2 <= plan.MOST_AXES
    return fits and platform == Platform("cpu") and not library.obstacle(rows.size, warn=True)


def triangles(rows: Array, inverted: bool) -> list[Array]:
    """The R of each matrix's `Q R`, with no negative pivot; and its inverse, if that is wanted."""
    square = ShapeDtypeStruct((*rows.shape[:-2], rows.shape[-1], rows.shape[-1]), rows.dtype)
    results = {"root": square} | ({"inverse": square} if inverted else {})
    options = Options(Chunking(None, on_cpu=True), platform=Platform("cpu"))
    return _launch({"X": rows}, results, options)
