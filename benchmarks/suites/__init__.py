"""Each suite has `JOBS`, which maps a name to a function that makes the job, tiny or not."""
