"""The stored formats: run directory, config, checkpoint and their migrations."""
