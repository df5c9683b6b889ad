"""The whole posterior under a Gaussian prior.

For one dataset, from the bottom up: `scatter` summarises the rows of X, `prior_form` prepares the
prior, `spread` factorises the covariance from the two, and `location` adds y to find the mean and
the evidence. `conditioning` and `queries` run these over a batch.

Values come from square roots, which keep their digits but have no derivative where the rank
changes. Derivatives come from the matrices that the roots stand for, which are smooth everywhere.
"""
