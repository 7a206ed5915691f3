# The NumPy backend, on the machine that makes the audit.
format: 1
device: cpu
