"""The same front-ends without dnnwrap: one module for each peer, and what they share."""
