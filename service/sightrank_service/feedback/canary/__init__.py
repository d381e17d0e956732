"""The canary's report, with the traffic and the statistics behind it."""
