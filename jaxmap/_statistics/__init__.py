"""What follows from a posterior: tests, sandwiches, nuisances, pooling and permutations."""
