"""Draw the manual's pictures: `python examples/pictures.py docs`."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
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
        noise = jm.UnknownNoise()
        fit = jm.fit(X, y, FLAT, likelihood=likelihood, noise_scale=noise, fit_intercept=True)
        axes.plot(years, fit.predict(X), label=f"{name}: {fit.coef[0]:.2f} ppm a year")
    axes.set(ylabel="CO₂ at Mauna Loa, ppm", title="Data of Keeling and Whorf, with faults added")
    axes.legend(loc="lower left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for draw in (robust,):
        draw().savefig(folder / f"{draw.__name__}.png", dpi=100)


if __name__ == "__main__":
    main()
