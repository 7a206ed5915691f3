"""Dense convolutions, as implicit GEMMs."""
