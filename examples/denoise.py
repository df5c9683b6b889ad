"""Denoise a photograph by fitting a regression to every one of its 8 × 8 patches.

Each patch is a dataset: y is its 64 noisy pixels, and X, shared by all, is a dictionary of cosines.
The priors are set from the noisy picture and the noise level alone.

The photograph is scikit-learn's china.jpg, by danielbuechele on Flickr, under CC BY 2.0.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d
from sklearn.linear_model import Lasso, Ridge

import jaxmap as jm

CREDIT = "Photograph: danielbuechele on Flickr, CC BY 2.0; cropped, made grey and given noise."
CROP = np.s_[40:380, 30:370]  # the tower: 333² = 110,889 patches
TINY_CROP = np.s_[150:190, 150:190]
PATCH = 8
NOISE = 0.1  # on a scale from black at 0 to white at 1
SAMPLE = 10_000  # patches for scikit-learn and the gradient check


def dct_dictionary() -> np.ndarray:
    """The 2-D cosine atoms as unit columns, less the constant one: that is the intercept."""
    waves = np.cos(np.pi * np.outer(np.arange(PATCH) + 0.5, np.arange(PATCH)) / PATCH)
    atoms = np.kron(waves, waves)[:, 1:]
    return (atoms / np.linalg.norm(atoms, axis=0)).astype(np.float32)


def prior_scales(X: np.ndarray, patches: np.ndarray) -> dict[str, np.ndarray]:
    """One scale an atom, so that each prior has the variance that the picture shows there.

    The atoms are orthonormal, so a coefficient's mean square is the signal's variance plus the
    noise's. An atom that holds nothing but noise gets scale 0, which leaves it out.
    """
    variance = np.maximum(np.mean((patches @ X) ** 2, axis=0) - NOISE**2, 0)
    return {"Gaussian": np.sqrt(variance), "Laplace": np.sqrt(variance / 2)}


def with_sklearn(prior: str, X: np.ndarray, patches: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """scikit-learn has one penalty for all columns, so the prior's scales go into the columns."""
    model = Ridge(NOISE**2) if prior == "Gaussian" else Lasso(NOISE**2 / len(X), precompute=True)
    return model.fit(X * scale, patches.T).coef_ * scale


def timed(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    return time.perf_counter() - start, result


def psnr(picture: np.ndarray, clean: np.ndarray) -> float:
    return float(-10 * np.log10(np.mean((picture - clean) ** 2)))


def fit_and_report(name: str, X: np.ndarray, patches: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Fit every patch under one prior, print how it went, and return the denoised patches."""
    prior = getattr(jm, name)(scale=scale)
    problem = X, patches, prior
    first_seconds, _ = timed(jm.fit, *problem, noise_scale=NOISE, fit_intercept=True)
    seconds, fit = timed(jm.fit, *problem, noise_scale=NOISE, fit_intercept=True)

    some = np.random.default_rng(0).permutation(len(patches))[:SAMPLE]
    coef, intercept, y = np.asarray(fit.coef)[some], np.asarray(fit.intercept)[some], patches[some]
    check = jm.check_gradient(coef, X, y, prior, noise_scale=NOISE, intercept=intercept)
    their_coef = with_sklearn(name, X, y, scale)  # its first call is not timed either
    their_seconds, _ = timed(with_sklearn, name, X, y, scale)

    rate, their_rate = len(patches) / seconds, len(some) / their_seconds
    print(f"\n{name} prior")
    print(
        f"  fits a second   {rate:,.0f} ({seconds:.2f} s; {first_seconds:.2f} s at the first call)"
    )
    print(f"  converged       {np.count_nonzero(fit.converged):,} of {len(patches):,}")
    print(f"  exact zeros     {np.mean(np.asarray(fit.coef) == 0):.0%} of the coefficients")
    print(f"  gradient check  {np.asarray(check).max():.1e}, the worst of {len(some):,} patches")
    print(f"  scikit-learn    {their_rate:,.0f} fits a second on those patches, in one call")
    print(f"  speed-up        {rate / their_rate:,.1f}×, same coefficients to ", end="")
    print(f"{np.abs(their_coef - coef).max():.0e}")
    return np.asarray(fit.predict(X))


def save_picture(panels: dict[str, np.ndarray], clean: np.ndarray, file: Path) -> None:
    figure = Figure(figsize=(14, 4), layout="constrained")
    titled = {f"{name}, {psnr(picture, clean):.1f} dB": picture for name, picture in panels.items()}
    titled["Original"] = clean
    for axes, (title, picture) in zip(figure.subplots(1, len(titled)), titled.items(), strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    figure.supxlabel(CREDIT, fontsize="small")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Denoise a photograph, patch by patch.")
    parser.add_argument("--tiny", action="store_true", help="use a small part of the photograph")
    parser.add_argument("--output", type=Path, default=Path("output/denoise.png"))
    options = parser.parse_args()

    clean = load_sample_image("china.jpg")[TINY_CROP if options.tiny else CROP].mean(-1) / 255
    noisy = np.random.default_rng(0).normal(clean, NOISE).astype(np.float32)
    X = dct_dictionary()
    patches = extract_patches_2d(noisy, (PATCH, PATCH)).reshape(-1, PATCH**2)
    print(f"{len(patches):,} patches of {len(X)} pixels over {X.shape[1]} cosines, ", end="")
    print(f"on {jax.devices()[0].device_kind}")

    panels = {"Noisy": noisy}
    for name, scale in prior_scales(X, patches).items():
        denoised = fit_and_report(name, X, patches, scale).reshape(-1, PATCH, PATCH)
        panels[f"{name} prior"] = picture = reconstruct_from_patches_2d(denoised, noisy.shape)
        before, after = psnr(noisy, clean), psnr(picture, clean)
        print(f"  PSNR            {after - before:+.1f} dB, from {before:.1f} to {after:.1f}")

    save_picture(panels, clean, options.output)
    print(f"\nSaved {options.output}\n{CREDIT}")


if __name__ == "__main__":
    main()
