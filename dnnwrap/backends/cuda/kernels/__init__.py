"""Our own kernels. Each has a .cu file, and a .py file whose `Family` offers and launches it.

A folder's `__init__` lists its families.
"""
