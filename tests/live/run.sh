#!/usr/bin/env bash
# run.sh PYTEST ARGUMENTS: runs live tests as root, beside a Docker engine of their own.
# Both are in new network, process and mount namespaces: nothing can reach or stop anything outside.
set -euo pipefail
cd "$(dirname "$0")/../.."
export LIVE=${LIVE:-$PWD/build/live}

if [ $$ != 1 ]; then
    tests/live/prepare.sh "$LIVE"
    exec unshare --net --mount --pid --fork --kill-child --mount-proc tests/live/run.sh "$@"
fi
mount -t tmpfs tmpfs /run
ip link set lo up
export PATH=$PWD/.venv/bin:$LIVE/compose/bin:/usr/bin:/usr/sbin:$PATH DOCKER_HOST=unix:///run/docker.sock
dockerd --data-root "$LIVE/docker" >"$LIVE/dockerd.log" 2>&1 &
trap 'kill $!; wait' EXIT
timeout 120 sh -c 'until docker info >/dev/null 2>&1; do sleep 1; done'
docker image inspect pgkq-base >/dev/null 2>&1 || tar -C "$LIVE/base" -c . | docker import - pgkq-base
docker ps --all --quiet | xargs -r docker rm --force >/dev/null  # from an interrupted run
docker volume prune --force >/dev/null
pytest --timeout 1800 "$@"
