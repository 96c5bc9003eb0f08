"""Sample trajectories, with transformers or on a server, reward them, and turn them into the work of a step."""
