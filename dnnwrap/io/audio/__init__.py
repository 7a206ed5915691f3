"""Recordings as mono samples at a model's rate: decode, cut, downmix and resample, in blocks."""
