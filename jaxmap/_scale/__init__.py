"""Data that `fit` cannot take whole: too many datasets, too many rows, or uneven lengths."""

from jaxmap._scale.ragged import Padded, bucket_datasets, pad_datasets
from jaxmap._scale.sources import fit_batches, fit_stream
from jaxmap._scale.stream import FitStream
from jaxmap._scale.summary import RowSummary, summarize

__all__ = [
    "FitStream",
    "Padded",
    "RowSummary",
    "bucket_datasets",
    "fit_batches",
    "fit_stream",
    "pad_datasets",
    "summarize",
]
