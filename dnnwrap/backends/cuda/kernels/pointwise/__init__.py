"""Kernels in which no thread needs another's result."""
