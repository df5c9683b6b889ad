"""The mathematics of one dataset, as the product runs it. Each file opens with its formula."""
