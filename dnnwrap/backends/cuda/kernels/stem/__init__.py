"""A one-channel convolution, recomputed inside the layer that reads it."""
