"""What every part of a worker shares: the change feed, thread pools, pacing, metrics and logs."""
