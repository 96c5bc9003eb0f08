"""The training loop: a driver, and the guards and hooks that it calls. `jobs/train.py` wires them together."""
