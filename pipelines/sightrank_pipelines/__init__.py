"""The offline jobs that the commands run: drafting, training, scoring files, and building logs."""
