"""The traffic and the statistics behind the canary's report."""
