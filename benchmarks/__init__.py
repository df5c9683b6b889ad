"""Speed and accuracy benchmarks: jaxmap beside its peers, every answer scored in float64."""
