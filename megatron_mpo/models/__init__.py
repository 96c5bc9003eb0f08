"""The models, on Megatron's layers. Their description (architecture, families, weights) needs no Megatron."""
