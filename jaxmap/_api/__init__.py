"""The entry points: check, call, wrap."""
