"""What the command line reports, for Python callers too."""
