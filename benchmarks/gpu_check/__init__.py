"""`make gpu-check`: the first thing to run on a GPU. See docs/gpu.md."""
