"""Rewards for sampled responses."""
