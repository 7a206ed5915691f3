# Every setting at its default. Copy this file, and keep the lines that you change.
device: auto
workspace_limit: 64MiB
arena_size: 0
arena_limit: 2GiB
tune: measure
search_trials: 32
search_log: null
providers: all
allow_tf32: false
max_plans: 1024
cache_dir: null
