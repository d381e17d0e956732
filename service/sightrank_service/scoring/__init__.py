"""The scoring engine. It runs a model by its signatures, and knows nothing of any model kind."""
