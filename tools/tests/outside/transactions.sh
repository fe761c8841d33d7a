#!/usr/bin/env bash
# Kafka's own users of transactions must be exact, though brokers or workers restart. Needs a JDK and Maven.
#   transactions.sh PATH_TO_RINGWAKE [PART...]    copier, streams or connect; all three if none is named
#   transactions.sh --kafka [PART...]             the same against Apache Kafka, which checks the test
# The brokers use the three ports from PORT (12392), and those 10000 above. Connect's workers use the next two.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
# shellcheck source=tools/tests/outside/cluster.sh
source "$here/cluster.sh"
target=${1:?name a ringwake binary, or --kafka}
shift
(($#)) || set -- copier streams connect
port=${PORT:-12392}
work=$(readlink -f "$(mktemp -d)")
trap 'cluster_kill "$work/cluster"; rm -rf "$work"' EXIT
# Faults.java calls these, since only it knows when a kill would interrupt something.
export -f node_kill node_start

# run VERSION PART...: runs the parts on a new cluster with that transaction.version.
run() {
    local java settings
    read -ra java <<<"java $JAVA_FLAGS -Dlog4j2.level=WARN"
    mapfile -t settings < <(grep '^[a-z]' "$here/broker.properties")
    settings+=("transaction.version=$1")
    if [[ $target == --kafka ]]; then
        # Kafka's own 9 s would outlast the transactions of Streams.
        "$here/kafka.sh" start "$work/cluster" "$port" "${settings[@]}" \
            broker.session.timeout.ms=3000 broker.heartbeat.interval.ms=500
    else
        cluster_configure "$work/cluster" "$port" "${settings[@]}"
        cluster_run "$work/cluster" "$port" "$target" serve
    fi
    if ! timeout --verbose --foreground 600 "${java[@]}" outside.Transactions "$work" "$port" "$@" >"$work/test.log" ||
        ! cluster_is_running "$work/cluster"; then
        tail -n 30 "$work"/*.log "$work"/cluster/[123]/log >&2
        echo "a part failed, or a broker ended" >&2
        exit 1
    fi
    cluster_kill "$work/cluster"
    rm -rf "${work:?}"/*
}

"$here/install.sh" jars
javac -proc:none -d "$outside/classes" "$here"/java/*.java
run 2 "$@"
run 1 "$@"
