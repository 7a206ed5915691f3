"""The memory that plans will take on a device that need not be here. Nothing is built or run."""
