"""The proximal loop, which minimises a smooth f plus a g that is known by its prox:

    x = prox(z - step · ∇f(z), step),    z = x + momentum · (x - the x before)

`fista` is that step as an optax transformation. `descend` is the one loop that drives it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmap._linalg.cholesky import probe
from jaxmap._linalg.elementwise import ratio
from jaxmap._linalg.products import roundoff
from jaxmap._runtime.control import fori_loop, select, when, while_loop

# A prox is tried at these shares of its moves. It may miss by this share, and this many roundings.
_SHARES, _SLACK, _ROUNDINGS = (0.003, 0.1, 0.5), 1e-3, 32


class FistaState(NamedTuple):
    """The latest proximal point, and Nesterov's sequence t, which sets the momentum."""

    iterate: Any
    t: Array
    steps: Array | None = None  # taken, if there is a schedule


def _inner_product(a: Array, b: Array) -> Array:
    return jnp.sum(a.conj() * b).real.astype(jnp.float32)


def fista(
    prox: Callable[[Any, Any], Any], step_size: ArrayLike | optax.Schedule
) -> optax.GradientTransformation:
    """Minimise `f + g`, given gradients of the smooth `f` and the proximal operator of `g`.

    From the look-ahead point `z`, a step finds `x = prox(z - step_size * grad f(z), step_size)`,
    then looks ahead to `x + momentum * (x - previous x)`. The momentum restarts whenever it points
    uphill (O'Donoghue and Candès). The loop's own parameters are `z`, which is not sparse: read the
    answer with `fista_params`.

    Args:
        prox: `prox(params, step_size) -> params`, on any pytree. Each prior's `prox` is one.
            For complex parameters, give `update` the conjugate of JAX's gradient, as in optax.
        step_size: At most `1 / L`, where L is the Lipschitz constant of the gradient of `f`; or
            an optax schedule.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, jaxmap as jm
        >>> loss = lambda w: jnp.sum((w - jnp.array([3.0, 0.5])) ** 2) / 2
        >>> optimiser = jm.fista(jm.Laplace().prox, step_size=1.0)
        >>> params = jnp.zeros(2)
        >>> state = optimiser.init(params)
        >>> for _ in range(5):
        ...     updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> jm.fista_params(state).tolist()
        [2.0, 0.0]
    """

    def init(params: Any) -> FistaState:
        steps = jnp.zeros((), jnp.int32) if callable(step_size) else None
        # With a copy, the parameters and the state can both be donated.
        return FistaState(jax.tree.map(jnp.array, params), jnp.ones((), jnp.float32), steps)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, FistaState]:
        if params is None:
            raise ValueError("fista needs the parameters: call update(grads, state, params).")
        size, steps = step_size, state.steps
        if callable(step_size):
            size, steps = step_size(steps), optax.safe_increment(steps)
        descended = jax.tree.map(
            lambda z, g: z - jnp.asarray(size, jnp.result_type(z)) * g, params, updates
        )
        iterate = prox(descended, size)
        step = jax.tree.map(jnp.subtract, iterate, params)
        move = jax.tree.map(jnp.subtract, iterate, state.iterate)
        alignment = jax.tree.map(_inner_product, step, move)
        t = jnp.where(sum(jax.tree.leaves(alignment)) < 0, 1, state.t)
        next_t = (1 + jnp.sqrt(1 + 4 * t * t)) / 2
        momentum = (t - 1) / next_t
        updates = jax.tree.map(lambda s, m: s + momentum.astype(m.dtype) * m, step, move)
        return updates, FistaState(iterate, next_t, steps)

    return optax.GradientTransformation(init, update)


def fista_params(state: Any) -> Any:
    """The answer held in the state of `fista`, alone or inside an `optax.chain`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, FistaState))
    found = [node for node in nodes if isinstance(node, FistaState)]
    if len(found) != 1:
        raise ValueError(f"Expected the state of one fista optimiser, but found {len(found)}.")
    return found[0].iterate


class Review(NamedTuple):
    """What a solver makes of the loop's point, as by an exact solve on its support."""

    point: Array  # the answer so far
    restarts: Array  # whether the loop is to go on from there, with no momentum
    is_done: Array
    notes: Any  # the solver's own


def descend(
    gradient: Callable[[Array], Array],
    prox: Callable[[Array, Any], Array],
    step_size: Array | Callable[[Any], Array],
    review: Callable[[Array, Array, Review], Review],
    first: Review,
    steps_per_round: int,
    limit: Array | int,
) -> tuple[Review, Array]:
    """Take rounds of steps from the first point, and return the last review and the steps taken.

    `review(point, steps, the last review)` runs only between rounds, since on a GPU each test waits
    for the host. The step size may be a function of its notes.
    """
    optimiser = fista(prox, 1.0)

    def step(notes: Any, _: int, loop: tuple) -> tuple:
        (params, state, steps), size = loop, step_size(notes) if callable(step_size) else step_size
        updates, state = fista(prox, size).update(gradient(params), state, params)
        moved = optax.apply_updates(params, updates), state, steps + 1
        return moved if isinstance(limit, int) else select(steps < limit, moved, loop)

    def one_round(last: tuple[Review, tuple]) -> tuple[Review, tuple]:
        _, state, steps = loop = last[1]
        found = review(fista_params(state), steps, last[0])
        loop = select(found.restarts, (found.point, optimiser.init(found.point), steps), loop)
        found = found._replace(is_done=found.is_done | (steps >= limit))
        return found, when(
            ~found.is_done, partial(fori_loop, steps_per_round, partial(step, found.notes)), loop
        )

    start = first.point, optimiser.init(first.point), jnp.int32(0)
    found, (*_, steps) = while_loop(lambda last: ~last[0].is_done, one_round, (first, start))
    return found, steps


def is_its_prox(
    energy: Callable[[Array], Array],
    prox: Callable[[Array, Any], Array],
    z: Array,
    step: Array,
    blur: Array | float = 0,
) -> Array:
    """Whether `w = prox(z, step)` seems to minimise a convex `energy(w) + ‖w - z‖² / (2 step)`.

    Then the energy lies above its tangent at w, whose slope is `(z - w) / step`. That is tried at
    points near w and far from it, on the prox's own path, and among w's nonzero entries.
    `blur` is the prox's own relative error, if that is more than a rounding.
    """
    z, step, blur = lax.stop_gradient((z, step, blur))
    w, u = prox(z, step), jnp.maximum(roundoff(z), blur).astype(z.dtype)
    shares = jnp.asarray(_SHARES, z.dtype)
    lines = jnp.stack([w, w * probe(w), z - w])
    moves = jnp.concatenate([shares, -shares])[:, None, None] * lines[None]
    points = w[None] + moves.reshape(-1, len(w))
    # A density allows an equality some tolerance, so a point that is barely outside is put inside.
    inside = jax.vmap(lambda point: prox(point, step * u))(points)
    is_near = jnp.abs(inside - points).max(1, keepdims=True) <= _SLACK * jnp.abs(w).max()
    on_path = jax.vmap(lambda share: prox(z, step * share))(jnp.concatenate([shares, 1 / shares]))
    # Rounding may have put w just outside a constraint. Inside lies toward 0, or away from z.
    nudge = _ROUNDINGS * u * jnp.maximum(jnp.abs(z), jnp.abs(w)).max()
    beside = [w - nudge * ratio(x, jnp.abs(x).max()) for x in (w, z - w)]
    points = jnp.vstack([w, *beside, jnp.where(is_near, inside, points), on_path])
    energies = lax.map(energy, points)
    own = energies[jnp.argmax(jnp.isfinite(energies[:3]))]
    rises = (points - w[None]) * ((z - w) / step)[None]
    pull = (jnp.abs(z - w) + u * jnp.abs(z)) / step
    terms = (jnp.abs(points) + (jnp.abs(w) + jnp.abs(z))[None]) * pull[None]
    terms += jnp.abs(points - w[None]) * (jnp.abs(z) / step)[None]
    unseen = jnp.abs(energies) + jnp.abs(own) + terms.sum(1)
    slack = _ROUNDINGS * u * unseen + _SLACK * jnp.abs(rises).sum(1)
    return jnp.isfinite(own) & ~(energies - own < rises.sum(1) - slack).any()
