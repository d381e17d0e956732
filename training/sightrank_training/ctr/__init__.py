"""The CTR trainer."""
