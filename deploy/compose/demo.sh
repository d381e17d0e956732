set -eu
models=$(sightrank models list --json)
if echo "$models" | grep -q '"state": *"live"'; then
    echo "A model is live, so the demo is skipped."
else
    sightrank demo
fi
