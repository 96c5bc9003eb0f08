"""Scores in, loss terms out. Nothing here knows of a model or of other ranks."""
