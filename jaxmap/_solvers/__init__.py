"""One method a file. Each solves one dataset; `_batching` spreads it over the batch."""
