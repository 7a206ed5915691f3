"""The layers. Each only adds nodes to a graph."""
