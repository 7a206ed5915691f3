"""The model file. docs/model-file.md has its format."""
