"""From a model's description and its weights to a Model."""
