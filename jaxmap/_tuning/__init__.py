"""Fits along a range of prior scales, and the choice of a scale for each dataset."""

from jaxmap._tuning.path_entry import path
from jaxmap._tuning.results import Path, Tuned
from jaxmap._tuning.tune_entry import tune

__all__ = ["Path", "Tuned", "path", "tune"]
