"""Our own kernels. Each has a .cu file, and a .py file that offers and launches it."""
