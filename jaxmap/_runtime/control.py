"""Control flow that stays lazy under `vmap`, and type-checks inside a user's `shard_map`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.flatten_util import ravel_pytree

T = TypeVar("T")
V = TypeVar("V")


def alike(tree: T, *others: Any) -> T:
    """Mark every array as varying across the devices that any leaf, here or in `others`, does."""

    def varying(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    def mark(leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        return lax.pcast(leaf, tuple(axes - varying(leaf)), to="varying")

    arrays = [leaf for leaf in jax.tree.leaves((tree, others)) if isinstance(leaf, Array)]
    axes = frozenset().union(*map(varying, arrays))
    return jax.tree.map(mark, tree) if axes else tree


def keeping_its_rule(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap what a `custom_jvp` rule calls, if that has rules or stopped gradients of its own.

    When `grad` hoists constants out of a `scan`, it strips the rule from any `custom_jvp` that it
    meets, and a second derivative then comes out wrong. It does not look inside a checkpoint, but
    linearising has by then taken one of those off.
    """
    return jax.checkpoint(jax.checkpoint(function, prevent_cse=False), prevent_cse=False)


def linear_solve(
    multiply: Callable[[T, V], V], solve: Callable[[T, V], V], system: T, side: V
) -> V:
    """`solve(system, side)`, with the derivatives that the symmetric `multiply` implies.

    The two functions must take their arrays from `system`, and close over none.
    """
    system, side = alike((system, side))
    # jax 0.10 cannot differentiate a solve of which only some leaves move, so they are joined.
    joined, split = ravel_pytree(side)

    def on_joined(function: Callable[[T, V], V], vector: Array) -> Array:
        return ravel_pytree(function(system, split(vector)))[0]

    return split(
        lax.custom_linear_solve(
            partial(on_joined, multiply), joined, lambda _, b: on_joined(solve, b), symmetric=True
        )
    )


def while_loop(test: Callable[[T], Any], step: Callable[[T], T], first: T) -> T:
    """`lax.while_loop`, for a state that starts with constants beside data."""
    return lax.while_loop(test, lambda state: alike(step(state), state), alike(first))


def fori_loop(count: int | Array, step: Callable[[Any, T], T], first: T) -> T:
    """Take this many steps, likewise. It is a `while_loop`, and so has no reverse derivative."""

    def counted(state: tuple[Array, T]) -> tuple[Array, T]:
        return state[0] + 1, step(*state)

    return while_loop(lambda state: state[0] < count, counted, (jnp.int32(0), first))[1]


@custom_vmap
def any_in_chunk(flags: Array) -> Array:
    """Each flag, or-ed over every enclosing `vmap`.

    A loop that tests this has one counter for the chunk, and spares the copy of its whole state
    that a batched test costs at each step. Its body must leave finished datasets as they are.
    """
    return flags


any_in_chunk.def_vmap(lambda _size, _batched, flags: (any_in_chunk(flags.any(0)), False))


def when(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds, else `value`.

    A batched `cond` would run both branches, and XLA moves work out of a loop even if that never
    runs. This way a chunk pays for `change` only when one of its datasets needs it.
    """
    condition, value = alike((lax.stop_gradient(condition), value))
    return lax.cond(
        any_in_chunk(condition),
        lambda old: alike(select(condition, change(old), old), old),
        lambda old: old,
        value,
    )


def select(condition: Array, if_true: T, if_false: T) -> T:
    """`where` over pytrees, with the condition on each leaf's leading axes."""

    def choose(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(b) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)
