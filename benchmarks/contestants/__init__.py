"""jaxmap and its peers. Each library is imported only when its entry runs."""

from benchmarks.contestants import closed_forms, jax_programs, libraries, ours

OURS = ours.ENTRIES
PEERS = (*closed_forms.ENTRIES, *libraries.ENTRIES, *jax_programs.ENTRIES)
