"""From a graph to tasks on buffers, with arena offsets; and what a backend must offer."""
