"""cuDNN through ctypes, by its backend (graph) API."""
