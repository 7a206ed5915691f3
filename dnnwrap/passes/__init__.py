"""Analyses of a graph, and rewrites from one graph to another."""
