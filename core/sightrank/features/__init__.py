"""Feature encoding, written once: a file's column and a request's value become the same numbers."""
