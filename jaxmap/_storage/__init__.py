"""Files and pickles. Both hold the one versioned `state`, which names nothing private."""
