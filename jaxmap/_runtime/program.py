"""`jax.jit`, except that a call with values on a CPU is interpreted while that is the quicker way.

Compiling takes some milliseconds for each step of a program, whatever the data's size. Most calls
take far less to run, since their heavy work is in the kernels. A program that is called often is
compiled beside its calls, so that none of them waits. Every choice counts entries and calls, and
never seconds, so a script gives the same digits each time it is run.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import get_opaque_trace_state

from jaxmap._runtime.interpreter import (
    BUDGET,
    Budget,
    MustCompileError,
    Plan,
    aligned_empty,
    is_aligned,
    opened,
    read_only,
)
from jaxmap._runtime.workers import settle

P = ParamSpec("P")
T = TypeVar("T")

# What compiling would cost, in the interpreter's units of work; and what a call costs beside its
# steps.
_PER_PROGRAM, _PER_STEP, _PER_CALL = 5e7, 2e6, 3e5
# A call that would spend over the first share of that is compiled at once. When the calls so far
# have spent the second share, compiling begins; and at the third, the compiled program takes over.
_ONE_CALL, _BEGINS, _TAKES_OVER = 0.5, 0.125, 1.0
# What XLA would spend to copy an entry of a host array.
_PER_HOST_ENTRY = 4
_SIGNATURES = 256
# XLA copies an array of under this many bytes on the caller's thread.
_COPIED_INLINE = 100_000
_NO_TRANSFORMATION = get_opaque_trace_state()


class _Interpreted:
    """A function at one signature, until its compiled program takes over."""

    def __init__(self, traced: Any) -> None:
        self._traced, self._plan = traced, functools.cache(functools.partial(Plan, traced.jaxpr))
        self._dtypes = [x.aval.dtype for x in opened(traced.jaxpr).invars]
        self._calls, self._spent = 0, 0.0  # as a share of the cost of compiling
        self._compiling: Future | None = None
        self.must_compile = False

    def __call__(self, arguments: tuple, leaves: Sequence[Any]) -> Any:
        # Only a loop is worth compiling for, so two calls begin nothing.
        if self._calls > 1 and self._spent > _BEGINS and not _is_forked():
            if self._compiling is not None and self._spent > _TAKES_OVER:
                return self._compiling.result()(*arguments)
            self._compiling = self._compiling or _compiled_aside(self._traced)
        copied = sum(x.size for x in leaves if isinstance(x, np.ndarray)) * _PER_HOST_ENTRY
        share = math.inf if _is_forked() else _ONE_CALL
        token = BUDGET.set(budget := Budget(_PER_PROGRAM * share + copied, _PER_STEP * share))
        try:
            with np.errstate(all="ignore"):
                found = self._plan()(*map(read_only, map(np.asarray, leaves, self._dtypes)))
        finally:
            BUDGET.reset(token)
        self._calls += 1
        self._spent += (budget.spent + _PER_CALL - copied) / (budget.credit - copied) * _ONE_CALL
        if self._compiling is None:
            self._spent = min(self._spent, 2 * _BEGINS)
        results = jax.device_put([_for_xla(np.asarray(x)) for x in found])
        return self._traced.out_tree.unflatten(results)


def _compiled_aside(traced: Any) -> Future:
    """Compile on a thread that the process waits for, since XLA cannot be stopped halfway."""
    outcome, x64 = Future[Any](), jax.config.jax_enable_x64

    def compiled() -> Any:
        with jax.enable_x64(x64):
            return traced.lower().compile()

    if threading.main_thread().is_alive():
        threading.Thread(target=settle, name="jaxmap", args=(compiled, outcome)).start()
    else:  # Python starts no more threads
        settle(compiled, outcome)
    return outcome


def _for_xla(result: np.ndarray) -> np.ndarray:
    """A result in memory of its own, which XLA keeps. A large copy would take XLA's threads."""
    if result.flags.writeable and (result.nbytes < _COPIED_INLINE or is_aligned(result)):
        return result
    own = aligned_empty(result.shape, result.dtype)
    own[...] = result
    return own


_first_process = functools.cache(os.getpid)


def _is_forked() -> bool:
    """Whether this process was forked after a call, and so has lost XLA's threads."""
    return _first_process() != os.getpid()


def _type_on_host(leaf: Any) -> Any:
    """What a trace depends on; or None for a leaf whose place, or whose type, needs XLA."""
    if isinstance(leaf, jax.Array):
        is_plain = not isinstance(leaf, jax.core.Tracer) and leaf.devices() == {_host()}
        is_plain = is_plain and not isinstance(leaf.sharding, jax.NamedSharding)
        return jax.typeof(leaf) if is_plain and isinstance(leaf.dtype, np.dtype) else None
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray | np.generic) else type(leaf)


@functools.cache
def _host() -> Any:
    return jax.local_devices()[0]


def is_top_level() -> bool:
    """Whether no transformation, such as `jit` or `grad`, is under way."""
    return get_opaque_trace_state() == _NO_TRANSFORMATION


def is_eager() -> bool:
    """Whether a call made now would run at once, on this process's first CPU device."""
    is_default = jax.default_backend() == "cpu" and jax.config.jax_default_device is None
    is_default = is_default and jax.sharding.get_abstract_mesh().empty
    return is_default and is_top_level()


def _mesh_to_enter(leaves: Sequence[Any]) -> jax.sharding.AbstractMesh | None:
    """The explicit mesh of any tracer, which `vmap` needs as a context if the user set none."""
    meshes = (jax.typeof(x).sharding.mesh for x in leaves if isinstance(x, jax.core.Tracer))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return mesh if jax.sharding.get_abstract_mesh().empty else None


def program(static: int = 0) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function of positional pytrees, of which the first `static` are constants."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        jitted = jax.jit(function, static_argnums=range(static))
        # An unused argument may be the only one that names the mesh's devices.
        in_mesh = jax.jit(function, static_argnums=range(static), keep_unused=True)
        known: Callable[..., list[_Interpreted]] = functools.lru_cache(_SIGNATURES)(lambda *_: [])
        register_backend_cache(known, "jaxmap's programs")  # for `jax.clear_caches`

        @functools.wraps(function)
        def call(*arguments: Any) -> T:
            leaves, structure = jax.tree.flatten(arguments[static:])
            if not is_eager() or not all(types := tuple(map(_type_on_host, leaves))):
                if (mesh := _mesh_to_enter(leaves)) is None:
                    return jitted(*arguments)
                with jax.sharding.use_abstract_mesh(mesh):
                    return in_mesh(*arguments)
            found = known(arguments[:static], structure, types, jax.config.jax_enable_x64)
            if not found:
                found.append(_Interpreted(jitted.trace(*arguments)))
            if _is_forked() or not found[0].must_compile:
                try:
                    return found[0](arguments[static:], leaves)
                except MustCompileError:
                    found[0].must_compile = True
            return jitted(*arguments)

        return call  # type: ignore[return-value]

    return decorate
