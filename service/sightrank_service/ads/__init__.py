"""Uploads, the encoders that they use, and look-alikes."""
