"""Describe a batch to a kernel, as the structures in `native/job.h`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmap._data.problem import Options

_MODEL = ("X", "weights", "y", "loc", "noise", "gaussian_scale", "laplace_scale")
_OBSERVATION = ("offset", "parameter", "sigma", "sigma_dof")
_STRUCTURE = ("lower", "upper", "total", "labels")
INPUTS = (*_MODEL, "init", "tol", "max_steps", "tilt", "intercept_tilt", *_OBSERVATION, *_STRUCTURE)
_SOLUTION = ("coef", "intercept", "status", "num_steps", "optimality", "sigma_found", "residual")
OPERANDS = (*INPUTS, *_SOLUTION, "spread", "slope", "sums", "root", "inverse", "num_rows")
SOLVERS = ("Primal", "Dual", "Lasso", "Posterior", "Triangle", "Bounded", "Groups")
MOST_AXES = 8

# Arrays, or their shapes and dtypes, by the names above. All have the same number of batch axes.
Operands = Mapping[str, Any]

# Up to this many columns, the lasso forms its whole Gram matrix. Beyond, it needs too few rows.
_LARGEST_WHOLE_GRAM = 8
# A CPU takes ridge fits of up to this many columns abreast, if this many lie along one axis.
# It holds this many rows of each.
_LARGEST_ABREAST = 44
_FEWEST_ABREAST = 4
# A Gram matrix of this few multiplications is quicker to form again for each dataset than to share.
_ABREAST_REPEAT = 2**13
_WIDEST_REGISTER = 16
_ABREAST_ROWS = 32
# An eigendecomposition costs about as much as this many inversions.
_FEWEST_STRENGTHS = 32
# How many entries of a wide Gram matrix, or of the lasso's list of pivots, are worth their room.
_SPARE_ENTRIES = 2**20
# A grain of datasets takes at least about this many multiplications, to repay handing it out.
_GRAIN_WORK = 2**19
# What a dataset costs besides its products, in multiplications.
_FIXED_WORK = 2**12


class Hardware(NamedTuple):
    """The sizes that suit a kind of device."""

    panel: int  # responses that are correlated together; at most `kLargestPanel`
    held_entries: int  # a design up to this size stays in scratch memory whole
    slab_entries: int  # of a larger one, this much is held at a time
    grains: int  # the batch is cut into at least about this many parts, if it can be


CPU = Hardware(panel=48, held_entries=2**20, slab_entries=2**15, grains=256)
CUDA = Hardware(panel=4, held_entries=2**10, slab_entries=2**9, grains=2**14)
# Sums along a slab are not blocked, so its length bounds their rounding.
_LONGEST_SLAB = 4096
_SHORTEST_SLAB = 32


class Shape(NamedTuple):
    """What is the same for all datasets; `job.h` describes each field."""

    method: int
    doubles: int
    n: int
    p: int
    given: int
    per_feature: int
    fit_intercept: int
    positive: int
    resumes: int
    slab: int
    panel: int
    whole_gram: int
    gram_rows: int
    history: int
    projects: int
    diagonalises: int
    abreast: int
    path_length: int
    likelihood: int
    window: int = 0
    min_rows: int = 0


class Plan(NamedTuple):
    """A whole job but for its buffers."""

    shape: Shape
    datasets: int
    grain: int  # the datasets that a worker takes at a time
    axes: list[tuple[int, list[int]]]  # each one's size and strides, the fastest first

    def encoded(self) -> np.ndarray:
        """`Shape` and `Batch`, as the kernels read them."""
        spare = [(1, [0] * len(OPERANDS))] * (MOST_AXES - len(self.axes))
        sizes, strides = zip(*self.axes, *spare, strict=True)
        counts = (self.datasets, self.grain, max(len(self.axes), 1))
        return np.array([*self.shape, *counts, *sizes, *np.ravel(strides)], np.int64)

    def over_windows(self, window: int, min_rows: int) -> "Plan":
        """The plan to fit every window of each dataset, a register of blocks at a time."""
        shape = self.shape._replace(window=window, min_rows=min_rows)
        blocks = self.datasets * math.ceil(shape.n / window)
        grain = _WIDEST_REGISTER // 2 * math.ceil(blocks / CPU.grains / _WIDEST_REGISTER)
        return Plan(shape, blocks, grain, self.axes)


def history(n: int, p: int) -> int:
    """Room for a full support to enter, and for as many pivots again."""
    return 2 * min(p, max(n, _SPARE_ENTRIES // (2 * p))) + 16


def may_outgrow(n: int, p: int) -> bool:
    """Whether an elastic net, whose support is not limited by n, may find too little room."""
    return history(n, p) < 2 * p + 16


def _axes(operands: Operands, batch: tuple[int, ...]) -> list[tuple[int, list[int]]]:
    """The batch axes, merged where they can be, with those that share most work first."""

    def stride(name: str, axis: int) -> int:
        array = operands.get(name)
        if array is None or array.shape[axis] == 1:
            return 0
        return math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize

    def disturbance(axis: int) -> tuple[bool, ...]:
        groups = [("X", "weights"), ("noise", "gaussian_scale")]
        return tuple(any(stride(name, axis) for name in group) for group in groups)

    axes: list[tuple[int, list[int]]] = []
    for axis in sorted((a for a in reversed(range(len(batch))) if batch[a] > 1), key=disturbance):
        strides = [stride(name, axis) for name in OPERANDS]
        if axes and strides == [axes[-1][0] * faster for faster in axes[-1][1]]:
            axes[-1] = (axes[-1][0] * batch[axis], axes[-1][1])
        else:
            axes.append((batch[axis], strides))
    return axes


def _run_length(axes: list[tuple[int, list[int]]], *names: str) -> int:
    """How many neighbouring datasets share these operands."""
    length = 1
    for size, strides in axes:
        if any(strides[OPERANDS.index(name)] for name in names):
            break
        length *= size
    return length


def make_plan(
    operands: Operands,
    options: Options,
    hardware: Hardware,
    resumes: bool = False,
    along_path: bool = False,
    likelihood: int = 0,
) -> Plan:
    """Plan a job. `along_path` says that the last batch axis runs over a Laplace path."""
    X, (n, p) = operands["X"], operands["X"].shape[-2:]
    batch = operands["root" if "root" in operands else "status"].shape[: X.ndim - 2]
    axes, datasets = _axes(operands, batch), math.prod(batch)
    uses = _run_length(axes, "X", "weights")
    solves = _run_length(axes, "X", "weights", "noise", "gaussian_scale")
    if likelihood:  # each dataset has its own weights at each step
        uses = solves = 1
    solver = "Lasso" if "laplace_scale" in operands else "Dual" if p > n else "Primal"
    solver = "Triangle" if "root" in operands else "Posterior" if "sums" in operands else solver
    solver = "Bounded" if "lower" in operands else "Groups" if "labels" in operands else solver

    held = p > n or (n * p <= hardware.held_entries and n <= _LONGEST_SLAB)
    rows = _SHORTEST_SLAB * max(hardware.slab_entries // (p * _SHORTEST_SLAB), 1)
    held &= solver != "Triangle" or n * p <= hardware.slab_entries
    slab = n if held else min(n, rows, _LONGEST_SLAB)
    whole_gram = solver in ("Primal", "Posterior")
    gram_rows = p * whole_gram
    if solver in ("Lasso", "Bounded", "Groups"):
        whole_gram = slab < n or p <= _LARGEST_WHOLE_GRAM or (uses >= p and p <= n)
        gram_rows = p if whole_gram else min(p, max(n, _SPARE_ENTRIES // p))
    # Projecting costs a product of the Gram matrix's size, and saves two solves at each use.
    projects = solver == "Primal" and slab == n and solves > 2 * n and "tilt" not in operands
    plain_ridge = hardware is CPU and solver == "Primal" and "tilt" not in operands
    strengths = uses // solves if plain_ridge and slab == n else 0
    if strengths and operands["gaussian_scale"].shape[-1] > 1:
        strengths *= _run_length(axes, "X", "weights", "gaussian_scale") == uses
    diagonalises = strengths >= _FEWEST_STRENGTHS
    abreast = plain_ridge and p <= _LARGEST_ABREAST
    abreast = (
        abreast
        and bool(axes)
        and axes[0][0] >= _FEWEST_ABREAST
        and (uses == 1 or n * (p + 1) ** 2 < _ABREAST_REPEAT)
    )

    def bits(names: Any) -> int:
        return sum(1 << OPERANDS.index(name) for name in names)

    scales = {"loc", "gaussian_scale", "laplace_scale", "lower", "upper"} & set(operands)
    shape = Shape(
        method=SOLVERS.index(solver),
        doubles=int(X.dtype == np.float64),
        n=n,
        p=p,
        given=bits(operands),
        per_feature=bits(name for name in scales if operands[name].shape[-1] > 1),
        fit_intercept=int(options.fit_intercept),
        positive=int(options.positive),
        resumes=int(resumes),
        slab=slab,
        panel=min(uses, hardware.panel),
        whole_gram=int(whole_gram),
        gram_rows=gram_rows,
        history=history(n, p) if solver in ("Lasso", "Bounded") else 0,
        projects=int(projects and solves == uses),
        diagonalises=int(diagonalises and not abreast),
        abreast=min(n, _ABREAST_ROWS) if abreast else 0,
        path_length=batch[-1] if along_path else 1,
        likelihood=likelihood,
    )
    return Plan(shape, datasets, _grain(shape, datasets, uses, hardware), axes)


def _grain(shape: Shape, datasets: int, uses: int, hardware: Hardware) -> int:
    """Whole paths and panels, and whole designs if there are enough of those."""
    n, p = shape.n, shape.p
    unit = uses if datasets >= uses * hardware.grains // 16 else max(shape.panel, shape.path_length)
    unit = math.lcm(unit, shape.path_length) if unit % shape.path_length else unit
    if shape.abreast:
        unit, uses = _WIDEST_REGISTER, 1
    if hardware is CUDA:
        return unit * max(min(uses, datasets // hardware.grains) // unit, 1)
    work = _FIXED_WORK + n * p * (1 + min(n, p) // (1 if shape.history else uses))
    return unit * math.ceil(max(_GRAIN_WORK / work, datasets / hardware.grains) / unit)
