"""Feature encoding. A file's column and a request's value become the same numbers."""
