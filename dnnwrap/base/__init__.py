"""Errors, dtypes, arrays and settings: what every other package uses."""
