"""Files: model YAML, checkpoints, audio and its features."""
