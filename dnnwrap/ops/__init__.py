"""The ops, by family. Each is one class that holds all that a pass needs to know of it."""
