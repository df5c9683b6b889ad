"""The whole posterior under a Gaussian prior.

For one dataset, from the bottom up: `design` summarises the rows of X, `model` prepares the prior,
`covariance` factorises the two, `system` holds all that, and `estimate` adds y to find the mean and
the evidence. `tasks` and `queries` run these over a batch, in the platform's widest floats. A
factorisation is made again when it is needed, and never kept.

Values come from square roots, which keep their digits but have no derivative where the rank
changes. Derivatives come from the matrices that the roots stand for, which are smooth everywhere.
"""
