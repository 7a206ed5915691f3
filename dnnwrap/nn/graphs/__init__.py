"""Graphs that users build by hand."""
