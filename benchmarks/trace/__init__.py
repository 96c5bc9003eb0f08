"""Run the trainer's CUDA path with no GPU, on fake tensors, as one rank of a full-size job. See docs/time_model.md.

It patches torch for good, so it runs in a process of its own and stays out of the installed package.
"""
