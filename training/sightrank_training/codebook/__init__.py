"""Learning visual IDs from pictures and their descriptions (Yu et al.)."""
