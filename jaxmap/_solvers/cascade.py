"""Choose the solvers for a batch, and run them in turn.

A solver is a function of the whole batch and of the answers so far. A quick one vouches for the
datasets that it can and leaves the rest unfinished, so only hard datasets pay for being hard.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from jaxmap._batching.chunks import Stage
from jaxmap._batching.platform import Platform, once_platform_is_known
from jaxmap._batching.sharding import on_each_device
from jaxmap._batching.stages import absorbing_vmap, batch_shape, count, map_stages, remap_stages
from jaxmap._data.problem import Options, Problem, Solution
from jaxmap._model.arrays import is_concrete
from jaxmap._model.status import UNFINISHED, gather_status
from jaxmap._solvers import fixed_point
from jaxmap._solvers.gaussian import dual, normal_equations, refined_qr, spectral
from jaxmap._solvers.kernels import call as kernels
from jaxmap._solvers.kernels.plan import may_outgrow
from jaxmap._solvers.sparse import homotopy, pivoting, splitting, support_newton

Solver = Callable[[Problem, Options, Solution | None], Solution]
T = TypeVar("T")

# A kernel gives each design to one thread. With fewer designs than this, and a Gram matrix that
# takes more multiplications than this, XLA's threaded products are the faster way.
_FEW_DESIGNS = 8
_LARGE_GRAM = 2**30
# This many responses of one wide design make matrix products of what a kernel does one by one.
_MANY_RESPONSES = 16
_LARGE_WIDE_DESIGN = 2**14


def staged(stages: Callable[[Problem, Options], list[Stage]]) -> Solver:
    """The solver that runs a one-dataset pipeline on the datasets that are unfinished."""

    def solver(problem: Problem, options: Options, previous: Solution | None) -> Solution:
        if previous is None:
            return map_stages(stages(problem, options), problem.rank, options.chunking)
        if problem.penalty.is_sparse:
            target = problem.target._replace(init=previous.coef, steps_taken=previous.num_steps)
            problem = problem._replace(target=target)
        pending = previous.status == UNFINISHED
        return remap_stages(stages(problem, options), options.chunking, pending, previous)

    return solver


def _jax_solvers(problem: Problem, options: Options) -> list[Solver]:
    n, p = problem.X.shape[-2:]
    if problem.penalty.other is not None:
        return [staged(fixed_point.stages)]
    if options.method == "fista":
        return [staged(support_newton.stages)]
    if problem.penalty.is_sparse:
        rest = [staged(pivoting.stages), staged(support_newton.stages)]
        if problem.path is not None:
            return [homotopy.solve, *rest]
        return [staged(splitting.stages), *rest] if splitting.suits(problem) else rest
    if options.method == "qr" or (p > n and problem.penalty.cov is not None):
        return [staged(refined_qr.stages)]
    use_dual = p > n and problem.penalty.precision is None
    rest = [staged((dual if use_dual else normal_equations).stages), staged(refined_qr.stages)]
    if options.method != "solve" and spectral.suits(problem):
        return [staged(spectral.stages), *rest]
    return rest


def products_dominate(problem: Problem, options: Options) -> bool:
    """Whether a Gaussian fit is mostly large products, which XLA spreads over the whole device."""
    n, p = problem.X.shape[-2:]
    designs = count(problem.design, problem.rank)
    shared = count(problem, problem.rank) >= _MANY_RESPONSES * designs
    if options.platform.name != "cpu":
        return shared and designs < _FEW_DESIGNS
    large = designs < _FEW_DESIGNS and n * p * min(n, p) > _LARGE_GRAM
    return large or (shared and p > n and n * p > _LARGE_WIDE_DESIGN)


def uses_kernels(problem: Problem, options: Options) -> bool:
    """Whether the kernels serve this batch. If they were asked for and cannot, this raises."""
    if options.method not in ("auto", "kernel"):
        return False
    obstacle = kernels.obstacle(problem, options)
    if obstacle and options.method == "kernel":
        raise ValueError(
            f"The kernels cannot serve this call, because {obstacle}. Use method='auto'."
        )
    return obstacle is None


def solvers(problem: Problem, options: Options) -> list[Solver]:
    """The solvers to try, quickest first. The last leaves no dataset unfinished."""
    in_jax, penalty = _jax_solvers(problem, options), problem.penalty
    if not uses_kernels(problem, options):
        return in_jax
    n, p = problem.X.shape[-2:]
    if not penalty.is_sparse:
        xla_first = products_dominate(problem, options) or (
            spectral.suits(problem) and (p > n or options.platform.name != "cpu")
        )
        return (
            [in_jax[0], kernels.solve]
            if xla_first and options.method == "auto"
            else [kernels.solve]
        )
    if penalty.gaussian_scale is not None and may_outgrow(n, p):
        return [kernels.solve, in_jax[-1]]
    return [kernels.solve]


def on_lowering(
    function: Callable[[Options, Any], T], options: Options, shapes: Callable[[Any], Any], tree: Any
) -> T:
    """`function(options, tree)` on each device's datasets, once `options` can name the platform.

    `tree` starts with a `Problem`, and `shapes(tree)` are those of the result. An enclosing `vmap`
    becomes one more batch axis, and so gets chunks and sharing too.
    """

    def lowered(platform: Platform, tree: Any) -> T:
        return function(options.for_platform(platform), tree)

    def locally(tree: Any) -> T:
        return once_platform_is_known(lowered, tree, shapes(tree))

    def everywhere(tree: Any) -> T:
        batch = batch_shape(tree, tree[0].rank)
        return on_each_device(locally, tree, batch, options.chunking.mesh_axes)

    return absorbing_vmap(everywhere)(tree)


def _take_turns(turn: int | None, options: Options, tree: tuple[Problem, Solution | None]) -> Any:
    problem, answers = tree[0].decomposed(options.chunking), tree[1]
    chain = solvers(problem, options)
    for solver in chain if turn is None else [chain[turn]]:
        answers = solver(problem, options, answers)
    return answers


def run(
    options: Options, problem: Problem, turn: int | None = None, previous: Solution | None = None
) -> Solution:
    """Run all the solvers, or the one whose turn it is. This has no derivative."""

    def shapes(tree: tuple[Problem, Any]) -> Solution:
        X = tree[0].X
        return Solution.shapes(batch_shape(tree, tree[0].rank), X.shape[-1], X.dtype)

    return on_lowering(partial(_take_turns, turn), options, shapes, (problem, previous))


def drive(attempt: Callable[..., T], inputs: Any) -> T:
    """Call a jitted `attempt(turn, inputs, previous)` until its result has nothing unfinished.

    With values at hand, a solver is not even compiled until a dataset needs it. Otherwise the turn
    is None, which asks for them all.
    """
    if is_concrete(inputs):
        answers, turn = attempt(0, inputs, None), 1
        if is_concrete(answers):  # under `jit`, not even constants are
            while (gather_status(answers.status) == UNFINISHED).any():  # type: ignore[attr-defined]
                answers, turn = attempt(turn, inputs, answers), turn + 1
            return answers
    return attempt(None, inputs, None)
