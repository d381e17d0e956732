"""Data reading, codebooks, CTR models, training and evaluation."""
