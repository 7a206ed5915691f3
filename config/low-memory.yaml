# For a GPU that is shared with a large model: a small arena, all of it taken at the start.
workspace_limit: 8MiB
arena_size: 256MiB
arena_limit: 256MiB
