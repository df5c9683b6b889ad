"""From cubes and long tables to plain arrays, and from results to named variables."""
