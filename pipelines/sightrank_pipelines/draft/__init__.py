"""Drafts a spec from a sample of the user's files, and says how sure each guess is."""
