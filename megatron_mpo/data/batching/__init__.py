"""Turn the examples of a step into packed micro-batches, balanced over the ranks."""
