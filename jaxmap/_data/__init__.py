"""A batch of regressions, and the forms into which solvers put its rows."""
