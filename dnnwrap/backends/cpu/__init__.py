"""The CPU backend: the same plans as on a GPU, launched as NumPy calls."""
