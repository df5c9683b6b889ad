"""Every output of the accuracy promise, on awkward float32 problems, against float64."""
