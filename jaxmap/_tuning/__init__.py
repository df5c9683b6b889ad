"""Fits along a range of prior scales, and the choice of a scale for each dataset."""

from jaxmap._tuning._path import path
from jaxmap._tuning._tune import tune
from jaxmap._tuning.results import Path, Tuned

__all__ = ["Path", "Tuned", "path", "tune"]
