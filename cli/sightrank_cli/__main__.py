"""`python -m sightrank_cli`, which is also what torchrun starts."""

from sightrank_cli.main import main

main()
