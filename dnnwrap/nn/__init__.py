"""Layers, functions and models. They build graphs, and know nothing of engines."""
