"""The CUDA backend. Importing its modules needs a CUDA extra, and starts no device."""
