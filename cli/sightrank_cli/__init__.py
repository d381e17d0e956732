"""The `sightrank` command and its demo."""
