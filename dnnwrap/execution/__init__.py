"""Plans, their cache, and running them on a device."""
