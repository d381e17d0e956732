"""The daily loop: recorded requests and events become logs, and old data is pruned."""
