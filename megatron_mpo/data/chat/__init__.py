"""Render samples with the chat template, tokenize them, and decide which tokens are supervised."""
