"""Convolutions that are not one GEMM."""
