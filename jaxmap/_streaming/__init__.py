"""Data that `fit` cannot take whole: too many datasets, too many rows, or uneven lengths."""
