"""Weights on disk: Hugging Face folders, distributed checkpoints, and their mappings to parameters."""
