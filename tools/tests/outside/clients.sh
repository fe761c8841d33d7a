#!/usr/bin/env bash
# Outside clients against Ringwake, run by an ordinary user. Needs kcat, strace and what install.sh needs.
#   clients.sh PATH_TO_RINGWAKE [CLIENT [WORKFLOW...]]
#   clients.sh --kafka [CLIENT [WORKFLOW...]]    the same workflows against Apache Kafka, which checks the tests
# The brokers use the three ports from PORT (12092), and those 10000 above.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
# shellcheck source=tools/tests/outside/cluster.sh
source "$here/cluster.sh"
target=${1:?name a ringwake binary, or --kafka}
shift
port=${PORT:-12092}
broker=127.0.0.1:$port
work=$(readlink -f "$(mktemp -d)")
clean_up() {
    if [[ -n ${dev:-} ]]; then kill "$dev" 2>/dev/null && wait; fi
    cluster_kill "$work/cluster"
    rm -rf "$work"
}
trap clean_up EXIT

passed=0
expect() {
    [[ $2 == "$3" ]] || { echo "$1: expected '$2', found '$3'" >&2; exit 1; }
    passed=$((passed + 1))
}

# A first try: `ringwake dev` with no settings, kcat, and a benchmark.
first_use() {
    touch dev.log
    "${as_user[@]}" ./ringwake dev --port "$port" >dev.log 2>&1 &
    dev=$!
    until grep -q bootstrap.servers dev.log; do
        kill -0 $dev || { cat dev.log >&2; exit 1; }
        sleep 0.1
    done

    expect "kcat lists the brokers" 3 "$(kcat -b "$broker" -L | grep -c '^  broker ')"
    for codec in none gzip snappy lz4 zstd; do
        seq 0 999 | kcat -b "$broker" -P -t "kcat-$codec" -z $codec
        expect "kcat, $codec" "$(seq 600 999)" "$(kcat -b "$broker" -C -t "kcat-$codec" -p 0 -o 600 -e -q)"
    done
    expect "kcat reads from the end" 999 "$(kcat -b "$broker" -C -t kcat-none -o -1 -e -q)"
    "$here/workflows.sh" "$broker" java round-trip
    ./ringwake bench run --bootstrap-server "$broker" --rate 2k --warm-up 0 --duration 1s --out . >bench.log 2>&1
    expect "Java's HdrHistogram reads both files" 2000 "$(java outside.Histograms run.ack.hlog run.ack.hgrm java.hlog)"
    expect "its own log is read" 1 "$(./ringwake bench report java.hlog | grep -c '^p99, ms *7.00$')"
    kill $dev
    wait $dev || true
    dev=

    refusal=$(strace -f -qq -o /dev/null -e inject=io_uring_setup:error=EPERM ./ringwake serve 2>&1 || true)
    expect "without io_uring, the fix is named" 1 "$(grep -c 'io_uring is unavailable.*seccomp' <<<"$refusal")"
    echo "clients: $passed passed, 0 failed"
}

"$here/install.sh"
mapfile -t settings < <(grep '^[a-z]' "$here/broker.properties")
if [[ $target == --kafka ]]; then
    "$here/kafka.sh" start "$work/cluster" "$port" "${settings[@]}"
else
    cp "$target" "$work/ringwake"
    chmod 777 "$work"
    cd "$work"
    as_user=()
    [[ $EUID == 0 ]] && as_user=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    (($#)) || first_use
    # `ringwake dev` cannot give each broker a rack of its own.
    cluster_configure "$work/cluster" "$port" "${settings[@]}"
    chmod -R a+rwX "$work/cluster"
    cluster_run "$work/cluster" "$port" "${as_user[@]}" ./ringwake serve
fi

if ! "$here/workflows.sh" "$broker" "$@" || ! cluster_is_running "$work/cluster"; then
    tail -n 30 "$work"/cluster/[123]/log >&2
    echo "a workflow failed, or a broker ended" >&2
    exit 1
fi
