"""Generate with the policy as it trains: to train on its own samples, and to evaluate it."""
