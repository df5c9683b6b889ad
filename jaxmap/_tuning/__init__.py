"""Criteria and searches that choose a prior's scale for each dataset."""
