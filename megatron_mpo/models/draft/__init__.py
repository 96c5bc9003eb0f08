"""A speculative draft (DSpark, arXiv:2607.05147): its shape, its weights and its layers."""
