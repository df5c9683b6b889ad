"""The whole posterior under a Gaussian prior.

For one dataset, from the bottom up: `design` summarises the rows of X, `prior` prepares the prior,
`system` factorises the two into a `CovarianceFactor`, and `estimate` adds y to find the mean and
the evidence. `tasks` runs these over a batch, and `queries` multiplies by the factors it kept.

A root is a constant. For derivatives it follows its matrix by the rule of `core.derivatives`, and
everything else is a plain expression in it.
"""
