"""`accelerate`: a module's forward, replaced by its own trace with our regions in it."""
