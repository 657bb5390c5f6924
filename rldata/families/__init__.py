"""All that is model-specific: plans, positions and model inputs."""
