"""Users' tables, in and out: CSV, TSV, JSON Lines and Parquet, read through DuckDB."""
