#!/usr/bin/env bash
# What the cluster files run on each node: node.sh setup [PIP PACKAGES] | head | worker | run ARGS
set -euo pipefail
venv=$HOME/pgkq-venv
export PATH=$venv/bin:$PATH RAY_AUTH_MODE=token GRPC_VERBOSITY=NONE
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
export RAY_enable_autoscaler_v2=0  # the newer one starts only some of a list of machines
ulimit -n "$(ulimit -Hn)"
task=$1
shift

case $task in
setup)
    chmod 600 ~/.ray/auth_token
    "$(dirname "$0")/install.sh" "$venv"
    [ $# = 0 ] || pip install --quiet --constraint "$(dirname "$0")/../constraints.txt" "$@"
    # Ray's launcher calls `ray` in a shell that reads this file.
    line='export PATH=$HOME/pgkq-venv/bin:$PATH RAY_AUTH_MODE=token'
    grep -qsxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
    ;;
head)
    # Its cores are for the learner, the selector and the reward, so no actor goes here.
    ray stop
    ray start --head --port=6379 --num-cpus=0 --include-dashboard=false --disable-usage-stats \
        --autoscaling-config="$HOME/ray_bootstrap_config.yaml"
    ;;
worker)
    ray stop
    ray start --address="$RAY_HEAD_IP:6379" --disable-usage-stats "$@"
    ;;
run)
    # In a session of its own, so that it outlives the connection. Only the watching ends with that.
    cd ~/project
    log=$(mktemp "$HOME/pgkq-$(date +%Y%m%d-%H%M%S)-XXX.log")
    setsid nohup pgkq "$@" --ray auto >"$log" 2>&1 </dev/null &
    echo "This goes on if you disconnect. Its log on the head: $log. To stop it there: kill $!"
    tail -n +1 --follow --pid $! "$log"
    wait $!
    ;;
*)
    echo "node.sh: unknown task $task" >&2
    exit 2
    ;;
esac
