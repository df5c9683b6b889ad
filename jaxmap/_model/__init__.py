"""What users state and get back: priors, likelihoods, the promise, statuses and results."""
