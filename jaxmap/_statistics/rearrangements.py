"""The rearrangements of a permutation test: some at random, or all that are distinct."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jaxmap._model.row_groups import group_places
from jaxmap._runtime.control import alike, any_in_chunk, while_loop


class Draws(NamedTuple):
    """For each draw, the row that takes each place, and the sign for a test that flips them."""

    orders: Array
    signs: Array

    def among(self, present: Array) -> Array:
        """The orders for one dataset. Each cycle skips its absent rows, which leaves it uniform."""

        def is_off(orders: Array) -> Array:
            return present[None] & ~present[orders]

        def follow(orders: Array) -> Array:
            onward = jnp.take_along_axis(orders, orders, 1)
            return jnp.where(present[orders], orders, onward)

        orders = while_loop(
            lambda x: any_in_chunk(is_off(x).any()), follow, alike(self.orders, present)
        )
        return jnp.where(present[None], orders, lax.iota(orders.dtype, len(present))[None])


def at_random(key_data: Array, numbers: Array, blocks: Array | None, n: int) -> Draws:
    """Each draw depends on its number alone. Rows move within their blocks, which flip whole."""
    # JAX's own draws from this key count up from 0, so these count down from the top.
    counters = ~numbers.astype(np.uint32)[:, None], lax.iota(np.uint32, n)[None]
    bits = threefry2x32_p.bind(*jnp.broadcast_arrays(key_data[0], key_data[1], *counters))[0]
    signs = 1 - 2 * (bits & 1).astype(np.int32)
    if blocks is None:
        return Draws(jnp.argsort(bits // 2).astype(np.int32), signs)
    shuffled = jnp.lexsort((bits // 2, jnp.broadcast_to(blocks, bits.shape)))
    orders = shuffled[:, jnp.argsort(jnp.argsort(blocks))].astype(np.int32)
    return Draws(
        orders, jnp.where((blocks == blocks[0]).all(), signs, signs[:, group_places(blocks)])
    )


def all_flips(units: np.ndarray, most: int) -> Draws | None:
    """Every choice of signs for these labels but the plain one, unless there are too many."""
    distinct, places = np.unique(units, return_inverse=True)
    if len(distinct) > math.log2(most + 1):
        return None
    signs = 1 - 2 * (np.arange(1, 2 ** len(distinct))[:, None] >> places & 1)
    return Draws(*np.array(np.broadcast_arrays(np.arange(len(units)), signs), np.int32))


def all_orders(kinds: np.ndarray, blocks: np.ndarray, most: int) -> Draws | None:
    """Every other distinct order of some kinds of rows within blocks, if they are few."""
    count, members = 1, np.split(np.argsort(blocks), np.flatnonzero(np.diff(np.sort(blocks))) + 1)
    for rows in members:
        sizes = np.unique(kinds[rows], return_counts=True)[1].tolist()
        for total, size in zip(itertools.accumulate(sizes), sizes, strict=True):
            if (count := count * math.comb(total, min(size, total - size, 64))) > most + 1:
                return None
    orders = np.arange(len(kinds), dtype=np.int32)[None]
    for rows in members:
        rows = rows[np.argsort(kinds[rows])]
        sizes = np.unique(kinds[rows], return_counts=True)[1].tolist()
        places = np.array(list(_shared_out(tuple(rows.tolist()), sizes)))
        orders = np.repeat(orders, len(places), 0)
        np.put_along_axis(orders, np.resize(places, (len(orders), len(rows))), rows[None], 1)
    orders = orders[(kinds[orders] != kinds).any(1)]
    return Draws(orders, np.ones_like(orders))  # type: ignore[arg-type]


def _shared_out(places: tuple[int, ...], sizes: list[int]) -> Iterator[tuple[int, ...]]:
    """Each way to give some places to kinds of these sizes, as the places of one after another."""
    if len(sizes) == 1:
        yield places
        return
    for own in itertools.combinations(places, sizes[0]):
        rest = tuple(sorted(set(places).difference(own)))
        yield from (own + others for others in _shared_out(rest, sizes[1:]))
