"""Spread work over a batch: stages, chunks, devices, and control flow that stays lazy."""
