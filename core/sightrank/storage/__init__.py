"""The three stores: the database holds the truth, files hold the bytes, and Redis only caches."""
