"""Turn a jaxpr into a list of NumPy calls, and run that within a budget.

Nested calls are inlined, constants are folded, and what no result needs is dropped, as XLA would.
Branches and loop bodies are planned when they first run. What has no rule, or has a parameter that
its rule does not name, is compiled: alone if it is a plain operation, and else with its program.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from jaxmap._runtime.operations import RULES, VIEWS, Operation, fill, rule_for

# Work is counted in entries of arrays, which take about a nanosecond each. This is that of a call.
_CALL = 2500
# The largest array that a step may make, where XLA might have fused it away.
_LARGEST_ARRAY = 2**25
_LARGEST_FOLDED = 2**10
_ALIGNMENT = 64
# About how many steps a solver has, which is not known until it is traced.
_SOLVER_STEPS = 500
# The primitives that only call a jaxpr, and how to get that from an equation.
CALLS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("jit", "remat2"), lambda equation: equation.params["jaxpr"]),
    **dict.fromkeys(("closed_call", "custom_jvp_call"), lambda eqn: eqn.params["call_jaxpr"]),
    "custom_vmap_call": lambda equation: equation.params["call"],
}
# The known parameters of each primitive that is no plain operation.
_PARAMETERS = {
    "jit": "jaxpr name inline keep_unused donated_invars ctx_mesh compiler_options_kvs "
    "in_shardings out_shardings in_layouts out_layouts",
    "remat2": "jaxpr prevent_cse differentiated policy",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vmap_call": "call rule in_tree out_tree",
    "custom_linear_solve": "const_lengths jaxprs",
    "platform_index": "platforms",
    "cond": "branches branches_platforms",
    "while": "cond_nconsts cond_jaxpr body_nconsts body_jaxpr",
    "scan": "reverse length jaxpr unroll num_consts num_carry ft_in ft_out",
}
_IDENTITIES = ("stop_gradient", "optimization_barrier", "sharding_constraint", "pvary")

_host_call = Primitive("jaxmap_host_call")
_host_call.multiple_results = True
_host_call.def_abstract_eval(lambda *_, function, types: types)


def host_call(function: Operation, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """In a trace that will be interpreted, call a function of NumPy arrays.

    It converts their dtypes itself, so that no converted copy is made for it.
    """
    types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
    return _host_call.bind(*arguments, function=function, types=types)


class MustCompileError(Exception):
    """Compiling would cost less than interpreting, or the program holds something unknown."""


class Budget:
    """The work that one call may still do. Each step that would not need compiling adds to it."""

    def __init__(self, credit: float, credit_per_step: float) -> None:
        self.credit, self.spent = credit, 0.0
        self._credit_per_step, self._seen = credit_per_step, set[Plan]()

    def spend(self, plan: "Plan") -> None:
        """Count a plan before it runs."""
        self._credit(plan)
        self.spent += plan.work
        self.foresee(0)

    def _credit(self, plan: "Plan") -> None:
        if plan not in self._seen:
            self._seen.add(plan)
            self.credit += plan.size * self._credit_per_step
            # Compiling would take in the later loops too, so the first must not give up for them.
            for body in plan.bodies:
                self._credit(body)

    def foresee(self, work: float) -> None:
        """Give up now, if this much more would be too much."""
        if self.spent + work > self.credit:
            raise MustCompileError


BUDGET: ContextVar[Budget] = ContextVar("budget")


def opened(closed: Any) -> Any:
    """The jaxpr itself, which before jax 0.12 stood inside a closed one."""
    return closed if hasattr(closed, "invars") else closed.jaxpr


class _Step(NamedTuple):
    equation: Any
    inputs: list[int]  # places in the list of values
    outputs: list[int]


class Plan:
    """A closed jaxpr as a function of NumPy arrays. A result that is not `used` is None.

    `carries` are the inputs that a loop takes from the first results. The plan writes into those
    that it only `fills`, so the loop must copy them once.
    """

    def __init__(
        self, closed: Any, used: Sequence[bool] | None = None, carries: Sequence[int] = ()
    ) -> None:
        self._inputs = len(opened(closed).invars)
        self._values: list[Any] = [None] * self._inputs  # only the constants are known
        self._pending: list[_Step] = []
        self._uncast: dict[int, int] = {}  # what each converted value was converted from
        outputs = self._inline(closed, range(self._inputs))
        used = used or [True] * len(outputs)
        self._outputs = [k if wanted else None for k, wanted in zip(outputs, used, strict=True)]
        self.steps: list[tuple] = []
        self.bodies: list[Plan] = []  # of its scans
        self.size, self.work, live = 0, 0.0, set(self._outputs)
        self.fills: list[int] = []
        uses = Counter([*self._outputs, *(k for step in self._pending for k in step.inputs)])
        unread = {
            pair
            for pair in zip(carries, outputs, strict=False)
            if uses[pair[0]] == uses[pair[1]] == 1
        }
        for equation, inputs, outputs in reversed(self._pending):
            if any(needed := [k in live for k in outputs]):
                spent, many = set(inputs) - live, equation.primitive.multiple_results
                live |= spent
                operation: Any = _operation(equation, needed)
                self.bodies += operation.args if equation.primitive.name == "scan" else ()
                work = _work(equation)
                if (
                    equation.primitive.name == "dynamic_update_slice"
                    and (inputs[0], *outputs) in unread
                ):
                    operation, work = fill, _CALL + equation.invars[1].aval.size
                    self.fills.append(inputs[0])
                self.steps.append((operation, inputs, outputs if many else outputs[0], spent))
                self.size, self.work = self.size + _size(equation), self.work + work
        self.steps.reverse()
        del self._pending

    def __call__(self, *arguments: Any) -> list[Any]:
        BUDGET.get().spend(self)
        values = [*arguments, *self._values[self._inputs :]]
        for operation, inputs, outputs, spent in self.steps:
            found = operation(*[values[k] for k in inputs])
            if type(outputs) is int:
                values[outputs] = found
            else:
                for k, value in zip(outputs, found, strict=True):
                    values[k] = value
            for k in spent:
                values[k] = None
        return [None if k is None else values[k] for k in self._outputs]

    def _add(self, value: Any = None, dtype: Any = None) -> int:
        self._values.append(None if value is None else read_only(np.asarray(value, dtype)))
        return len(self._values) - 1

    def _inline(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr, constants = opened(closed), getattr(closed, "consts", ())
        places = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            places[variable] = self._add(constant, variable.aval.dtype)

        def place(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._add(atom.val, atom.aval.dtype) if is_literal else places[atom]

        for equation in jaxpr.eqns:
            outputs = self._outputs_of(equation, [place(atom) for atom in equation.invars])
            places.update(zip(equation.outvars, outputs, strict=True))
        return [place(atom) for atom in jaxpr.outvars]

    def _outputs_of(self, equation: Any, inputs: list[int]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        known, types = [self._values[k] for k in inputs], [x.aval for x in equation.outvars]
        if name in _PARAMETERS and not params.keys() <= set(_PARAMETERS[name].split()):
            raise MustCompileError
        if name in CALLS:
            return self._inline(CALLS[name](equation), inputs)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            own = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self._inline(params["jaxprs"].solve, own + inputs[sum(lengths) :])
        if name == "platform_index":
            # A branch for CPUs only steers around a fault of XLA's, so this takes the default.
            return [self._add(params["platforms"].index(None), np.int32)]
        if name in _IDENTITIES or (
            name == "convert_element_type" and equation.invars[0].aval.dtype == types[0].dtype
        ):
            return inputs
        if name in ("cond", "select_n") and known[0] is not None and not any(_strides(known[0])):
            choice = int(known[0].flat[0]) if known[0].size else 0
            if name == "select_n":
                return [inputs[1 + choice]]
            return self._inline(params["branches"][choice], inputs[1:])
        is_small = name in VIEWS or (name in RULES and types[0].size <= _LARGEST_FOLDED)
        if is_small and len(types) == 1 and all(value is not None for value in known):
            found = _operation(equation, [True])(*known)
            return [self._add(found[0] if equation.primitive.multiple_results else found)]
        outputs = [self._add() for _ in types]
        if name == "convert_element_type":
            self._uncast[outputs[0]] = inputs[0]
        elif name == _host_call.name:
            inputs = [self._uncast.get(k, k) for k in inputs]
        self._pending.append(_Step(equation, inputs, outputs))
        return outputs


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that marks an array, and every view of it, as one that a result must not alias."""
    (view := array.view()).flags.writeable = False
    return view


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Room for a result, on a boundary at which XLA takes it over with no copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def is_aligned(array: np.ndarray) -> bool:
    """Whether XLA would take an array over with no copy."""
    return array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0


def _strides(array: np.ndarray) -> list[int]:
    return [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]


def _size(equation: Any) -> int:
    """About how many steps XLA would compile for it, since that takes every branch."""
    branches = equation.params.get("branches", ())
    inner = [one.primitive.name for branch in branches for one in opened(branch).eqns]
    return 1 + len(inner) + _SOLVER_STEPS * inner.count("jaxmap_deferred")


def _work(equation: Any) -> float:
    name = equation.primitive.name
    if name in VIEWS or name in _CONTROL:
        return _CALL
    made = max(x.aval.size for x in equation.outvars)
    if name not in RULES:
        return 50 * _CALL + made
    return _CALL + max(
        [made if made <= _LARGEST_ARRAY else np.inf, *(x.aval.size for x in equation.invars)]
    )


def _is_plain(parameter: Any) -> bool:
    """Whether a parameter holds no program. From jax 0.12, some name a `jax.numpy` function."""
    is_numpy = type(parameter).__module__.startswith("jax._src.numpy.")
    return is_numpy or isinstance(parameter, str | int | float | np.dtype | Enum)


def _operation(equation: Any, used: list[bool]) -> Operation:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CONTROL:
        return _CONTROL[primitive.name](equation, used)
    types = [x.aval for x in (*equation.outvars, *equation.invars)]
    if equation.effects or not all(isinstance(getattr(x, "dtype", None), np.dtype) for x in types):
        raise MustCompileError
    if operation := rule_for(primitive.name, types[0], types[len(equation.outvars) :], params):
        return operation
    if not all(map(_is_plain, jax.tree.leaves(params))):
        raise MustCompileError

    def in_jax(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, primitive.bind(*arguments, **params))

    return in_jax


def _cond(equation: Any, used: list[bool]) -> Operation:
    branch = cache(lambda k: Plan(equation.params["branches"][k], used))
    return lambda index, *arguments: branch(int(index))(*arguments)


def _while(equation: Any, _: list[bool]) -> Operation:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test, body = Plan(params["cond_jaxpr"]), cache(lambda: Plan(params["body_jaxpr"]))

    def loop(*arguments: Any) -> Sequence[Any]:
        state: Sequence[Any] = arguments[second:]
        while (running := test(*arguments[:first], *state)[0]).any():
            moved = body()(*arguments[first:second], *state)
            # Under `vmap` each dataset has a test of its own, and keeps its state once that fails.
            state = moved if running.all() else list(map(_where_leading(running), moved, state))
        return state

    return loop


def _where_leading(flags: Any) -> Operation:
    return lambda a, b: np.where(np.expand_dims(flags, tuple(range(flags.ndim, a.ndim))), a, b)


def _scan(equation: Any, used: list[bool]) -> Operation:
    params = equation.params
    length, body = params["length"], params["jaxpr"]
    # What is scanned over, and what is stacked, has one more axis outside the body than inside.
    carried = sum(
        x.aval.ndim == y.ndim for x, y in zip(equation.outvars, body.out_avals, strict=True)
    )
    whole = sum(x.aval.ndim == y.ndim for x, y in zip(equation.invars, body.in_avals, strict=True))
    first, carries = whole - carried, range(whole - carried, whole)

    def loop(plan: Plan, *arguments: Any) -> list[Any]:
        state = tuple(np.array(arguments[k]) if k in plan.fills else arguments[k] for k in carries)
        rows = arguments[whole:]
        stacks = [np.empty(x.aval.shape, x.aval.dtype) for x in equation.outvars[carried:]]
        for done in range(length):
            k, spent = (
                length - 1 - done if params["reverse"] else done,
                (budget := BUDGET.get()).spent,
            )
            found = plan(*arguments[:first], *state, *(x[k] for x in rows))
            state = tuple(found[:carried])
            for stack, value in zip(stacks, found[carried:], strict=True):
                stack[k] = 0 if value is None else value
            budget.foresee((budget.spent - spent) * (length - 1 - done))
        return [*state, *stacks]

    return partial(loop, Plan(body, [True] * carried + used[carried:], carries))


# Rules for the primitives that hold functions: from an equation, and which of its results are used.
_CONTROL: dict[str, Callable[[Any, list[bool]], Operation]] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    _host_call.name: lambda equation, _: equation.params["function"],
}
