"""Norms and statistics."""
