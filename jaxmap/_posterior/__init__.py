"""The whole posterior under a Gaussian prior.

For one dataset, from the bottom up: `design` summarises the rows of X, `model` prepares the prior,
`system` factorises the two into a `CovarianceFactor`, and `estimate` adds y to find the mean and
the evidence. `tasks` runs these over a batch, and `queries` multiplies by the factors it kept.

Values come from square roots, which keep their digits but have no derivative where the rank
changes. Derivatives come from the matrices that the roots stand for, which are smooth everywhere.
"""
