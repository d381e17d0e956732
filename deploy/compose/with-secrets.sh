# Runs a command with the URLs of the stores, passwords included.
set -eu
SIGHTRANK_DATABASE_URL="postgresql://sightrank:$(cat /secrets/postgres)@postgres/sightrank"
SIGHTRANK_REDIS_URL="redis://:$(cat /secrets/redis)@redis"
export SIGHTRANK_DATABASE_URL SIGHTRANK_REDIS_URL
exec "$@"
