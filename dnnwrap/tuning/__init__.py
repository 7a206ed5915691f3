"""Autotuning: timing candidates, checking them, and remembering the winners."""
