"""The priors, one a file."""
