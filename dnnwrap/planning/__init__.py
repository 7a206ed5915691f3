"""From steps to a plan: packing, tasks, the choice of candidates, the arena's layout, the cache."""
