"""The config's sections, which `megatron_mpo.config.schema` joins and exports."""
