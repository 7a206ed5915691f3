"""Live streams: what each keeps between its pushes, and the call that steps many at once."""
