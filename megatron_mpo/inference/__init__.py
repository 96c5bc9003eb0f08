"""Jobs that run in one process on transformers' own model: decoding, sampling and calibration."""
