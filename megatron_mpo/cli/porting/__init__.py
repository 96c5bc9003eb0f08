"""The flags of ms-swift, TRL, Megatron-LM and Megatron-Bridge. One table drives the parser and docs/porting.md."""
