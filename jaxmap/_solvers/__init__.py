"""The solvers, one method a file; the cascade that runs them; and their derivatives."""
