"""The memory that a model will take on a device, worked out on any machine."""
