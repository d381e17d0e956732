"""Pictures and texts to vectors and visual IDs, at run time."""
