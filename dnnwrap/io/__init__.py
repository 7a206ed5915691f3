"""Files that users hold: audio, manifests, checkpoints, arrays and profiles."""
