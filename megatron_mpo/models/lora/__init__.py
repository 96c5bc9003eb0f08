"""LoRA (arXiv:2106.09685): where adapters go, their layers, and PEFT's files."""
