"""Draw the manual's pictures: `python examples/pictures.py docs`."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from statsmodels.datasets import co2

import jaxmap as jm

FLAT = jm.Gaussian(scale=np.inf)


def robust() -> Figure:
    """Weekly CO₂ at Mauna Loa (Keeling and Whorf), with some late readings spoilt on purpose."""
    series, rng = co2.load_pandas().data["co2"]["1994":], np.random.default_rng(0)
    years = np.asarray(series.index.year + series.index.day_of_year / 365.25)
    spoilt = rng.random(len(years)) < np.interp(years, [1996, 2002], [0.02, 0.3])
    y = series.to_numpy() - spoilt * rng.uniform(5, 30, len(years))
    waves = [wave(2 * np.pi * k * years) for k in (1, 2) for wave in (np.sin, np.cos)]
    X = np.column_stack([years - 1998, *waves])

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(years, y, ".", color="0.65", markersize=4, label="readings, some spoilt")
    for name, likelihood in {"least squares": None, "Huber": jm.Huber()}.items():
        fit = jm.fit(X, y, FLAT, likelihood=likelihood, fit_intercept=True)
        axes.plot(years, fit.predict(X), label=f"{name}: {fit.coef[0]:.2f} ppm a year")
    axes.set(ylabel="CO₂ at Mauna Loa, ppm", title="Data of Keeling and Whorf, with faults added")
    axes.legend(loc="lower left")
    return figure


def unmixing() -> Figure:
    """A simulated scene of three materials whose spectra are much alike."""
    rng, bands = np.random.default_rng(3), np.linspace(0, 1, 60)[:, None]
    spectra = 0.3 + 0.3 * np.exp(-(((bands - [0.42, 0.5, 0.58]) / 0.25) ** 2))
    shares = np.exp(130 * gaussian_filter(rng.normal(size=(200, 300, 3)), (14, 14, 0)))
    truth = shares / shares.sum(-1, keepdims=True)
    pixels = truth @ spectra.T + rng.normal(0, 0.04, (200, 300, 60))
    priors = {"Least squares": FLAT, "Bounded, sum 1": jm.Bounded(FLAT, lower=0.0, total=1.0)}
    maps = {"True fractions (simulated)": truth}
    for name, prior in priors.items():
        found = np.asarray(jm.fit(spectra, pixels, prior).coef)
        maps[f"{name}: RMS error {np.sqrt(np.mean((found - truth) ** 2)):.2f}"] = found

    colours = np.array([[0.9, 0.62, 0.0], [0.0, 0.62, 0.45], [0.0, 0.3, 0.7]])
    figure = Figure(figsize=(9, 2.5), layout="constrained")
    for axes, (title, fractions) in zip(figure.subplots(1, 3), maps.items(), strict=True):
        axes.imshow(np.clip(fractions @ colours, 0, 1))
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.supxlabel("60,000 regressions in one call: 60 bands on 3 materials", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (robust, unmixing):
        draw().savefig(folder / f"{draw.__name__}.png", dpi=100)


if __name__ == "__main__":
    main()
