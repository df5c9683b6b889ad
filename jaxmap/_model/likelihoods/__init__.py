"""The likelihoods, one a file."""
