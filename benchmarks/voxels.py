"""Time a general linear model and one contrast for every voxel, beside nilearn's `run_glm`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from nilearn.glm import compute_contrast
from nilearn.glm.first_level import run_glm
from scipy.signal import lfilter

import jaxmap as jm
from benchmarks.records import command_line, markdown_table, save
from benchmarks.timing import best_times

ROWS, COLUMNS = 300, 20
FLAT = jm.Gaussian(scale=np.inf)
# nilearn rounds ρ down to a hundredth, which moves a t statistic by up to about this much.
TOLERANCES = {"ols": 1e-3, "ar1": 0.15}


def scan(voxels: int) -> tuple[np.ndarray, np.ndarray]:
    """A design with a column of ones, and signals near 1,000 with autocorrelated noise."""
    rng = np.random.default_rng(0)
    X = np.c_[lfilter([1], [1, -0.8], rng.normal(size=(ROWS, COLUMNS - 1)), axis=0), np.ones(ROWS)]
    noise = lfilter([10], [1, -0.3], rng.standard_normal((voxels, ROWS), np.float32))
    y = 1000 + 0.5 * rng.normal(size=(voxels, COLUMNS)) @ X.T + noise
    return X.astype(np.float32), y.astype(np.float32)


def ours(X: Any, y: Any, contrast: np.ndarray, model: str) -> Any:
    rho = "estimate" if model == "ar1" else None
    belief = jm.posterior(X, y, FLAT, noise_scale=jm.UnknownNoise(), autocorrelation=rho)
    test = belief.t_test(contrast)
    return jax.block_until_ready((test.statistic, test.p_value))[0]


def theirs(X: np.ndarray, y: np.ndarray, contrast: np.ndarray, model: str) -> np.ndarray:
    test = compute_contrast(*run_glm(y, X, noise_model=model), contrast, stat_type="t")
    return (test.stat(), test.p_value())[0]


def main() -> None:
    options = command_line(__doc__).parse_args()
    X, y = scan(500 if options.tiny else 100_000)
    contrast, on_device, by_rows = np.eye(COLUMNS)[0], (jnp.asarray(X), jnp.asarray(y)), y.T.copy()
    (fit,) = best_times(lambda: jm.fit(*on_device, FLAT))
    rows = []
    for model, name in {"ols": "white", "ar1": "AR(1), estimated"}.items():
        calls = (
            partial(ours, *on_device, contrast, model),
            partial(theirs, X, by_rows, contrast, model),
        )
        difference = np.quantile(np.abs(calls[0]() - calls[1]()), 0.99)
        if not difference <= TOLERANCES[model]:
            raise SystemExit(f"Under {name} noise, the t statistics differ by {difference:.2g}.")
        own, peer = best_times(*calls)
        rows.append(
            [name, f"{own:.3f} s", f"{own / fit:.1f}×", f"{peer:.2f} s", f"{peer / own:.1f}×"]
        )
    table = markdown_table(["noise", "jaxmap", "over a white fit", "nilearn", "ratio"], rows)
    save(options.output / "voxels", {"rows": rows}, f"{len(y):,} × {ROWS} × {COLUMNS}", table)


if __name__ == "__main__":
    main()
