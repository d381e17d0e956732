"""From a log to batches: reading, splitting and vocabularies."""
