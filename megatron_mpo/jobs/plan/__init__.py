"""Estimate the memory, the time and the cost of a run, from its options and the model's config."""
