"""The scoring engine and its HTTP service. Nothing here imports torch."""
