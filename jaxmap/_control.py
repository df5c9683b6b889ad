"""Control flow that stays lazy under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

T = TypeVar("T")


@custom_vmap
def any_in_tile(flags: Array) -> Array:
    """Each flag, or-ed over every enclosing `vmap`.

    A loop that tests this has one counter for the tile, and spares the copy of its whole state
    that a batched test costs at each step. Its body must leave finished datasets as they are.
    """
    return flags


any_in_tile.def_vmap(lambda _size, _batched, flags: (any_in_tile(flags.any(0)), False))


def when(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds, else `value`.

    A batched `cond` runs both branches. A batched loop runs only if some member asks, so a tile
    pays for `change` only when one of its datasets needs it.
    """
    return lax.while_loop(
        lambda state: state[0],
        lambda state: (jnp.zeros_like(state[0]), change(state[1])),
        (condition, value),
    )[1]


def select(condition: Array, if_true: T, if_false: T) -> T:
    """`where` over pytrees, with the condition on each leaf's leading axes."""

    def choose(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(b) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)
