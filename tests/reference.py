"""Float64 answers from NumPy and SciPy alone, and the accuracy promise as assertions."""

from typing import NamedTuple

import numpy as np
from cases import GAUSSIAN_KINDS
from numpy.linalg import norm
from scipy import linalg

# Relative error in Gaussian coefficients, by dtype and by the largest condition number it covers.
COEFFICIENT_ERROR = {"float32": {1e3: 1e-4, 1e4: 2e-3}, "float64": {1e3: 1e-11, 1e4: 1e-10}}
CONVERGED_ERROR = 1e-2
OBJECTIVE_EXCESS = {"float32": 1e-6, "float64": 1e-12}
# Coefficients that explain less than this share of y are near zero, and are judged against y.
NEAR_ZERO = 1e-3
# A coefficient is plainly zero when the data's pull on it is this share short of its penalty.
ZERO_MARGIN = 0.05


class Answer(NamedTuple):
    coef: np.ndarray
    intercept: float


def _whitened(case, values):
    """The rows that have weight, centred if there is an intercept, in units of their noise."""
    present = case.sample_weight > 0
    values, weights = values[present], case.sample_weight[present]
    if case.fit_intercept and present.any():
        values = values - values[weights.argmax()]  # a constant column becomes exactly zero
        values = values - np.average(values, 0, weights)
    return (values.T * np.sqrt(weights)).T / case.noise_scale


def least_squares_form(case):
    """X and b such that the data's term of the objective is `‖b - X (coef - loc)‖² / 2`."""
    X = _whitened(case, case.X)
    return X, _whitened(case, case.y) - X @ case.loc


def best_intercept(case, coef):
    present = case.sample_weight > 0
    if not (case.fit_intercept and present.any()):
        return 0.0
    return np.average(case.y[present] - case.X[present] @ coef, 0, case.sample_weight[present])


def _inverse(scale):
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)


def _nonzero(sizes):
    return np.where(sizes > 0, sizes, 1)


def _root(matrix):
    """R with `R Rᵀ = matrix`, accurate however the diagonal is scaled."""
    sizes = _nonzero(np.sqrt(np.diag(matrix)))
    values, vectors = linalg.eigh(matrix / np.outer(sizes, sizes))
    return sizes[:, None] * vectors * np.sqrt(np.maximum(values, 0))


def _gaussian(case):
    """The coefficients, the condition number κ, and `‖r‖ / (‖X‖‖w‖)` of the scaled system."""
    X, b = least_squares_form(case)
    n, p = X.shape
    if case.kind == "gaussian" and 0 < 10 * n < p and np.isfinite(case.scale).all():
        # Stacking would need p × p numbers; the minimum-norm solution of [X S, I] is the same.
        system = np.hstack([X * case.scale, np.eye(n)])
        z, _, _, singular = linalg.lstsq(system, b)
        ratio = norm(z[p:]) / (singular[0] * norm(z[:p]))
        return case.loc + case.scale * z[:p], singular[0], ratio
    # With coef = loc + basis z, the prior's term is ‖penalty z‖² / 2.
    if case.kind == "cov":
        basis, penalty = _root(case.matrix), np.eye(p)
    elif case.kind == "precision":
        basis, penalty = np.eye(p), _root(case.matrix).T
    else:
        basis = np.eye(p)[:, case.scale > 0]
        penalty = _inverse(case.scale)[:, None] * basis
    system, side = np.vstack([X @ basis, penalty]), np.concatenate([b, np.zeros(p)])
    sizes = norm(system, axis=0)
    used = sizes > 0
    if not used.any():
        return case.loc, 1.0, 0.0
    system = system[:, used] / sizes[used]
    z, _, _, singular = linalg.lstsq(system, side)
    ratio = norm((side - system @ z)[:n]) / _nonzero(singular[0] * norm(z))
    condition = singular[0] / singular[-1] if singular[-1] > 0 else np.inf
    return case.loc + basis[:, used] @ (z / sizes[used]), condition, ratio


class _Sparse(NamedTuple):
    """`‖b - X z‖² / 2 + Σ l1 |z| + Σ l2 z² / 2`, with unit columns and `z = sizes (coef - loc)`."""

    X: np.ndarray
    b: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    sizes: np.ndarray
    pinned: np.ndarray
    positive: bool

    @classmethod
    def of(cls, case):
        X, b = least_squares_form(case)
        flat = np.full_like(case.loc, np.inf)
        l1_scale, l2_scale = {
            "gaussian": (flat, case.scale),
            "elastic": (case.scale, case.gaussian_scale),
        }.get(case.kind, (case.scale, flat))
        sizes = _nonzero(np.hypot(norm(X, axis=0), _inverse(l2_scale)))
        l1, l2 = _inverse(l1_scale) / sizes, (_inverse(l2_scale) / sizes) ** 2
        pinned = (l1_scale == 0) | (l2_scale == 0)
        return cls(X / sizes, b, l1, l2, sizes, pinned, case.kind == "positive")

    def value(self, z):
        return norm(self.b - self.X @ z) ** 2 / 2 + self.l1 @ np.abs(z) + self.l2 @ z**2 / 2

    def pull(self, z):
        return self.X.T @ (self.b - self.X @ z) - self.l2 * z

    def slack(self, z):
        """How far the pull on each coefficient is from moving it off zero."""
        pull = self.pull(z)
        return np.where(self.pinned, np.inf, self.l1 - (pull if self.positive else np.abs(pull)))

    def violation(self, z):
        on_support = np.abs(self.pull(z) - self.l1 * np.sign(z))
        worst = np.where(z != 0, on_support, np.maximum(-self.slack(z), 0)).max()
        return worst / _nonzero(norm(self.b) + norm(z))

    def descend(self, z, signs):
        """Minimise with these signs fixed, dropping each coefficient that reaches zero."""
        while (support := np.flatnonzero(signs)).size:
            system = np.vstack([self.X[:, support], np.diag(np.sqrt(self.l2[support]))])
            _, singular, axes = linalg.svd(system, full_matrices=False)
            seen = singular > 1e-13 * singular[0]
            slope = axes @ (self.pull(z) - self.l1 * signs)[support]
            if norm(slope[~seen]) > 1e-14 * norm(self.b):
                # Along a null direction only the penalty changes, and it falls until a sign does.
                direction, limit = slope[~seen] @ axes[~seen], np.inf
            else:
                direction, limit = (slope[seen] / singular[seen] ** 2) @ axes[seen], 1.0
            shrinking = direction * signs[support] < 0
            room = np.where(shrinking, np.abs(z[support]) / _nonzero(np.abs(direction)), np.inf)
            z[support] += min(room.min(), limit) * direction
            if room.min() > limit:
                return
            z[support[room.argmin()]] = signs[support[room.argmin()]] = 0

    def minimise(self):
        """An active-set method, whose result is accepted only if it is optimal."""
        z = np.zeros_like(self.l1)
        for _ in range(100 + 20 * len(z)):
            if self.violation(z) < 1e-14:
                break
            signs, slack = np.sign(z), np.where(z == 0, self.slack(z), np.inf)
            if slack.min() < -1e-14 * norm(self.b):
                signs[slack.argmin()] = np.sign(self.pull(z)[slack.argmin()])
            self.descend(z, signs)
        assert self.violation(z) < 1e-12, "the reference did not reach its own optimum"
        return z


def solve(case):
    """The MAP estimate of one dataset."""
    case = case.member()
    if case.kind in GAUSSIAN_KINDS:
        coef = _gaussian(case)[0]
    else:
        problem = _Sparse.of(case)
        coef = case.loc + problem.minimise() / problem.sizes
    return Answer(coef, best_intercept(case, coef))


def optimality_violation(case, coef):
    """The largest violation of the optimality conditions under a separable prior, free of units."""
    problem = _Sparse.of(case := case.member())
    return problem.violation((coef - case.loc) * problem.sizes)


def objective_excess(case, coef):
    """The objective above its minimum, over the objective at `loc`."""
    problem = _Sparse.of(case := case.member())
    excess = problem.value((coef - case.loc) * problem.sizes) - problem.value(problem.minimise())
    return excess / max(norm(problem.b) ** 2 / 2, 1e-200)


def coefficient_error(case, coef, expected=None):
    """The relative 2-norm error, with coefficients scaled by their column norms."""
    case = case.member()
    expected = solve(case).coef if expected is None else expected
    sizes = norm(_whitened(case, case.X), axis=0)
    size = norm(sizes * expected)
    if size <= NEAR_ZERO * norm(_whitened(case, case.y)):
        size = norm(_whitened(case.but(fit_intercept=False), case.y))
    return norm(sizes * (coef - expected)) / max(size, 1e-200)


def is_promised(case):
    """Whether a fit must converge, rather than merely be honest about its status."""
    if case.kind not in GAUSSIAN_KINDS:
        return True
    _, condition, residual_ratio = _gaussian(case.member())
    return condition <= 1e4 and condition * residual_ratio <= 1


def _assert_sparse(case, coef, dtype):
    excess = objective_excess(case, coef)
    assert excess <= OBJECTIVE_EXCESS[dtype.name], f"the objective is {excess:.2e} too high"
    problem = _Sparse.of(case)
    # The pull is the same at every minimiser, so this holds even where they are not unique.
    margin = ZERO_MARGIN * problem.l1 + 100 * np.finfo(dtype).eps * norm(problem.b)
    zeros = problem.slack(problem.minimise()) > margin
    np.testing.assert_array_equal(coef[zeros], case.loc[zeros], "zeros are not exact")
    assert not problem.positive or (coef >= case.loc).all(), "a coefficient is below loc"


def _assert_gaussian(case, coef, dtype, strict):
    expected, condition, _ = _gaussian(case)
    bound = CONVERGED_ERROR
    if strict:
        assert condition <= 1e4, f"this test asks for more than is promised: κ = {condition:.1e}"
        bound = COEFFICIENT_ERROR[dtype.name][1e3 if condition <= 1e3 else 1e4]
    error = coefficient_error(case, coef, expected)
    assert error <= bound, f"the error is {error:.2e}, above {bound:.0e}, at κ = {condition:.1e}"
    if case.scale is not None:
        np.testing.assert_array_equal(coef[case.scale == 0], case.loc[case.scale == 0])


def _assert_intercept(case, coef, intercept, dtype):
    present = case.sample_weight > 0
    terms = np.abs(case.y[present]) + np.abs(case.X[present]) @ (np.abs(coef) + np.abs(case.loc))
    bound = 100 * np.finfo(dtype).eps * terms.max(initial=0) * case.fit_intercept
    error = abs(intercept - best_intercept(case, coef))
    assert error <= bound, f"the intercept is off by {error:.2e}, above {bound:.2e}"


def _assert_members(case, fit, must_converge):
    coefs, intercepts, statuses = map(np.asarray, (fit.coef, fit.intercept, fit.status))
    dtype, batch = coefs.dtype, case.batch_shape
    assert coefs.shape == batch + case.X.shape[-1:]
    assert intercepts.shape == statuses.shape == batch
    rounded = case.astype(dtype)
    for index in np.ndindex(batch):
        member, coef = rounded.member(index), coefs[index].astype(np.float64)
        try:
            assert np.isfinite(coef).all(), f"coef is {coef}, with status {statuses[index]}"
            strict = must_converge(member)
            if statuses[index] != 0:
                assert not strict, f"the status is {statuses[index]}, not CONVERGED"
                continue
            if case.kind in GAUSSIAN_KINDS:
                _assert_gaussian(member, coef, dtype, strict)
            else:
                _assert_sparse(member, coef, dtype)
            _assert_intercept(member, coef, float(intercepts[index]), dtype)
        except AssertionError as error:
            error.add_note(f"in dataset {index} of {batch}: {case.kind}, {dtype}")
            raise


def assert_right(case, fit):
    """Every dataset converged, to the accuracy that its condition number calls for."""
    _assert_members(case, fit, lambda member: True)


def assert_right_where_promised(case, fit):
    """Datasets inside the promise are right, and those beyond it are honest."""
    _assert_members(case, fit, is_promised)


def assert_honest(case, fit):
    """Every answer is finite, and none that says it converged is wrong.

    Flags alone would pass this, so the caller must also check the statuses.
    """
    _assert_members(case, fit, lambda member: False)
