#!/usr/bin/env bash
# Three Apache Kafka brokers on loopback, to compare Ringwake with.
#   kafka.sh start DIR PORT [KEY=VALUE...]   nodes 1-3 serve on PORT to PORT+2, and use the ports 10000 above those;
#                                            {node} in a value stands for the node's id
#   kafka.sh stop DIR                        ends them, and leaves their data and logs in DIR
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
# shellcheck source=tools/tests/outside/cluster.sh
source "$here/cluster.sh"

start() {
    local dir=$1 port=$2 java node setting features=() formatting=()
    read -ra java <<<"java $JAVA_FLAGS -Xmx1G -Dlog4j2.level=WARN"
    "$here/install.sh" jars
    cluster_configure "$@"
    # What is a setting to Ringwake is a feature of the storage to Kafka.
    for setting; do
        if [[ $setting == transaction.version=* ]]; then features=(--feature "$setting"); fi
    done
    for node in 1 2 3; do
        "${java[@]}" kafka.tools.StorageTool format --cluster-id b3V0c2lkZS1jbGllbnRzIQ "${features[@]}" \
            --config "$dir/$node/server.properties" >"$dir/$node/log" 2>&1 &
        formatting+=($!)
    done
    for node in 1 2 3; do
        wait "${formatting[node - 1]}" || { cat "$dir/$node/log" >&2; exit 1; }
    done
    cluster_run "$dir" "$port" "${java[@]}" kafka.Kafka
}

if [[ ${1:-} == start ]] && (($# >= 3)); then
    start "$(readlink -m "$2")" "${@:3}"
elif [[ ${1:-} == stop ]] && (($# == 2)); then
    cluster_kill "$(readlink -m "$2")"
else
    sed -n '2,5s/^# //p' "$0" >&2
    exit 2
fi
