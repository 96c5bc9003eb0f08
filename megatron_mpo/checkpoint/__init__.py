"""Weights on disk: the rules that place them in a model, Hugging Face folders, and distributed checkpoints."""
