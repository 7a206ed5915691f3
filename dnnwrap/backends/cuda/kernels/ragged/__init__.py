"""Packing items of different lengths into a micro-batch, and unpacking them."""
