# Puts random passwords in a folder, and keeps those that are already there.
set -eu
cd "$1"
for name in postgres redis grafana; do
    [ -s "$name" ] || od -An -v -N24 -tx1 /dev/urandom | tr -d ' \n' >"$name"
done
printf 'requirepass %s\nsave ""\nmaxmemory 256mb\nmaxmemory-policy allkeys-lru\n' "$(cat redis)" >redis.conf
