"""One dataset's answers in float64, by NumPy and SciPy alone."""

from typing import Any

import numpy as np
from numpy.linalg import norm
from scipy import linalg, optimize

from benchmarks.promise.problems import Batch

# Under this share of the largest, an eigenvalue of a prior's matrix is zero.
NULL = 1e-12
# Under this share of the largest, a singular value is only the decomposition's rounding.
ROUNDING = 2e-16


class Rows:
    """The data's term of the objective, times σ², as `‖b - Z coef‖² / 2`."""

    def __init__(self, data: Batch) -> None:
        self.data, weights = data, data.weights
        # About the heaviest row, the mean is small and loses nothing.
        both = np.c_[data.X, data.y]
        if data.setting.fit_intercept:
            both = both - both[weights.argmax()]
            both -= weights @ both / weights.sum()
        self.centred, self.roots = both, np.sqrt(weights)
        self.Z, self.b = both[:, :-1] * self.roots[:, None], both[:, -1] * self.roots
        self.lengths = norm(self.Z, axis=0)

    def error(self, coef: np.ndarray, exact: np.ndarray) -> float:
        """As the promise measures it."""
        size = max(norm(self.lengths * exact), 0.1 * norm(self.b), 1e-300)
        return float(norm(self.lengths * (coef - exact)) / size)

    def squared_errors(self, coef: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of squared residuals of `(..., p)` coefficients."""
        return (self.centred[:, -1] - coef @ self.centred[:, :-1].T) ** 2 @ weights


def condition_number(system: np.ndarray) -> float:
    """With the columns scaled to length 1."""
    lengths = norm(system, axis=0)
    values = linalg.svdvals(system[:, lengths > 0] / lengths[lengths > 0])
    tall = 0 < len(values) == np.count_nonzero(lengths)
    return values[0] / max(values[-1], 1e-300) if tall else 1.0 if not len(values) else np.inf


class Ridge(Rows):
    """`coef = flat a + proper v`, v standard normal, with one SVD for every scale and noise."""

    def __init__(self, data: Batch) -> None:
        super().__init__(data)
        kind, p = data.setting.prior, data.setting.p
        values, vectors = linalg.eigh(
            data.spread**2 * np.eye(p) if kind == "scale" else data.spread
        )
        kept, power = values > NULL * values[-1], -0.5 if kind == "precision" else 0.5
        proper = vectors[:, kept] * values[kept] ** power
        proper[np.diag(data.spread) == 0 if kind == "cov" else []] = 0  # not even rounding
        flat = vectors[:, ~kept & (kind == "precision")]
        self.proper, self.prior_rows = proper, data.noise * linalg.pinv(proper)

        present, ones = data.weights > 0, self.roots[:, None][:, : data.setting.fit_intercept]
        q, r = linalg.qr(np.c_[ones, self.Z @ flat][present])
        count = r.shape[1]
        self.singular = condition_number(r) > 1e6  # flat directions that the rows hardly settle
        self.flat_root = flat @ linalg.pinv(r[ones.shape[1] : count, ones.shape[1] :], rtol=0)
        self.flat_basis, rest = q[:, ones.shape[1] : count], q[:, count:]
        left, singular, right = linalg.svd(rest.T @ self.Z[present] @ proper)
        singular[singular < ROUNDING * singular.max(initial=0)] = 0
        self.left, self.present = rest @ left, present
        self.right = proper @ right.T
        self.right -= self.flat_root @ self.flat_basis.T @ self.Z[present] @ self.right
        self.singular_values, self.along = singular, self.left.T @ self.b[present]
        with np.errstate(divide="ignore"):
            self.log_volume = np.log(np.diag(r) ** 2).sum() - np.log(data.weights[present]).sum()

    def _signal(self, ratio: np.ndarray, length: int) -> np.ndarray:
        """`(ratio · s)²`, padded. A ratio is a factor on the prior's scale over the noise."""
        values = np.pad(self.singular_values, (0, length - len(self.singular_values)))
        return (np.asarray(ratio)[..., None] * values) ** 2

    def coef(self, ratio: np.ndarray) -> np.ndarray:
        s = self.singular_values
        shrunk = s * self.along[: len(s)] / (s * s + np.asarray(ratio)[..., None] ** -2.0)
        unshrunk = self.flat_root @ self.flat_basis.T @ self.b[self.present]
        return shrunk @ self.right[:, : len(s)].T + unshrunk

    def cov_root(self) -> np.ndarray:
        shares = (1 + self._signal(1 / self.data.noise, self.right.shape[1])) ** -0.5
        return np.c_[self.right * shares, self.data.noise * self.flat_root]

    def misfit(self, ratio: np.ndarray) -> np.ndarray:
        return (self.along**2 / (1 + self._signal(ratio, len(self.along)))).sum(-1)

    def log_evidence(self, ratio: np.ndarray, noise: np.ndarray) -> np.ndarray:
        logs = np.log1p(self._signal(ratio, len(self.along))).sum(-1) + self.log_volume
        logs += len(self.along) * np.log(2 * np.pi * noise**2)
        return -(logs + self.misfit(ratio) / noise**2) / 2

    def leave_one_out(self, ratio: np.ndarray) -> np.ndarray:
        left = 1 / (1 + self._signal(ratio, len(self.along)))
        return np.mean(((left * self.along) @ self.left.T / (left @ self.left.T**2)) ** 2, -1)

    def condition(self) -> float:
        """κ of the system in the coefficients, or in the prior's own directions if that is more."""
        in_range = self.Z @ self.proper
        whitened = np.r_[in_range, self.data.noise * np.eye(in_range.shape[1])]
        own = condition_number(whitened) if self.data.setting.prior == "cov" else 1.0
        full_rank = self.right.shape[1] + self.flat_root.shape[1] == self.data.setting.p
        return max(own, condition_number(np.r_[self.Z, self.prior_rows]) if full_rank else 1.0)


class Lasso(Rows):
    """An active-set method whose residuals have extra digits, so it ends at a true minimiser."""

    def __init__(self, data: Batch, factor: float = 1.0) -> None:
        super().__init__(data)
        kind, p = data.setting.prior, data.setting.p
        ridges: Any = data.noise / data.spread[1:]
        ridge = np.diag(ridges) if kind == "elastic net" else np.zeros((0, p))
        system = np.r_[self.Z, ridge]
        self.units = 1 / np.where(system.any(0), norm(system, axis=0), 1)
        self.system, self.side = system * self.units, np.pad(self.b, (0, len(ridge)))
        self.l1 = self.units * data.noise**2 / (factor * data.spread[0])
        self.positive = kind == "non-negative"

    def coef(self, start: np.ndarray) -> np.ndarray:
        """The minimiser that a descent from `start` reaches, which matters if there are many."""
        system, z = self.system.astype(np.longdouble), (start / self.units).astype(np.longdouble)
        signs, rounding = np.sign(z), 3e-16 * norm(self.side)
        for _ in range(30 * len(z)):
            active, descent = np.flatnonzero(signs), (self.side - system @ z) @ system
            _, values, axes = np.linalg.svd(self.system[:, active])
            values = np.pad(values, (0, len(active) - len(values)))
            slope, seen = axes @ (descent - self.l1 * signs).astype(float)[active], values > 1e-12
            step, reach = (slope[seen] / values[seen] ** 2) @ axes[seen], 1.0
            if norm(slope[~seen]) > 1e-14 * norm(self.side):
                step, reach = slope[~seen] @ axes[~seen], np.inf
            shrinking = step * signs[active] < 0
            room = np.where(shrinking, np.abs(z[active] / np.where(shrinking, step, 1)), np.inf)
            z[active] += min(room.min(initial=np.inf), reach) * step
            if room.min(initial=np.inf) <= reach:
                z[active[room.argmin()]] = signs[active[room.argmin()]] = 0
            elif norm(step) <= 1e-6 * norm(z.astype(float)):
                descent = (self.side - system @ z) @ system
                excess = (descent if self.positive else np.abs(descent)) - self.l1
                excess[active] = 0
                if excess.max() <= rounding:
                    return z.astype(float) * self.units
                signs[excess.argmax()] = np.sign(descent[excess.argmax()])
        raise ArithmeticError("float64 cannot settle this problem")

    def nearest(self, coef: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """With no penalty, all that fit as `exact` does are minimisers. Return that nearest."""
        if self.l1.any() or np.isfinite(self.condition(exact)):
            return exact
        held = 1e7 * np.linalg.svd(self.system, full_matrices=False)[2]
        sides = np.r_[held @ (exact / self.units), coef / self.units]
        return optimize.nnls(np.r_[held, np.eye(len(coef))], sides)[0] * self.units

    def condition(self, coef: np.ndarray) -> float:
        """κ of the active columns."""
        return condition_number(self.system[:, coef != 0])

    def cov_root(self, coef: np.ndarray) -> np.ndarray:
        """Of the inverse Hessian on the support."""
        root = np.zeros((len(coef), len(self.system)))
        root[coef != 0] = np.linalg.pinv(self.system[:, coef != 0], rtol=0)
        return root * self.units[:, None] * self.data.noise
