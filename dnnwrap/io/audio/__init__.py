"""Recordings as 16 kHz mono samples: decode, cut, choose a channel and resample, in blocks."""
