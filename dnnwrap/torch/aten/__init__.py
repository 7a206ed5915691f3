"""From PyTorch's ATen graph, as it is before dispatch, to our models."""
