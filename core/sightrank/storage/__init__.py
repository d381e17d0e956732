"""The three stores, as rows and bytes: the database, the files, and Redis as a cache."""
