"""Files -> rows -> samples -> tokens -> packs. Nothing here imports Megatron."""
