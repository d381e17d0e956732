"""The scoring engine. It knows the three parts of a model, and nothing of any model kind."""
