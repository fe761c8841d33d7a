#!/usr/bin/env bash
# Three brokers in network namespaces of their own, each cut off in turn under the loss checker. Needs root.
#   namespaces.sh PATH_TO_RINGWAKE
set -euo pipefail
ringwake=$(readlink -f "$1")
work=$(mktemp -d)
hub=ringwake-$$-hub
started=()
clean_up() {
    kill -KILL "${started[@]}" 2>/dev/null || true
    wait 2>/dev/null
    for name in hub 1 2 3; do ip netns delete "ringwake-$$-$name" || true; done
    rm -rf "$work"
}
trap clean_up EXIT

# The checker runs in the hub, beside the bridge that joins the brokers.
ip netns add $hub
ip -n $hub link add bridge0 type bridge
ip -n $hub address add 10.77.0.254/24 dev bridge0
ip -n $hub link set bridge0 up
for node in 1 2 3; do
    host=ringwake-$$-$node
    ip netns add "$host"
    ip -n $hub link add "port$node" type veth peer name eth0 netns "$host"
    ip -n $hub link set "port$node" master bridge0 up
    ip -n "$host" address add "10.77.0.$node/24" dev eth0
    ip -n "$host" link set eth0 up
    ip -n "$host" link set lo up
    ip netns exec "$host" "$ringwake" serve --override "node.id=$node" --override "log.dirs=$work/$node" \
        --override "listeners=PLAINTEXT://10.77.0.$node:9092,CONTROLLER://10.77.0.$node:9093" \
        --override controller.quorum.bootstrap.servers=10.77.0.1:9093,10.77.0.2:9093,10.77.0.3:9093 \
        --override "cluster.secret=only for $work" 2>"$work/$node.log" &
    started+=($!)
done

# Waits until the brokers' logs hold a text more often than the given count.
await() {
    for _ in $(seq 1200); do
        (($(count "$1") > $2)) && return
        sleep 0.05
    done
    cat "$work"/*.log >&2
    echo "never logged: $1" >&2
    exit 1
}
count() { cat "$work"/*.log | grep -c "$1" || true; }

await "is ready for clients" 2
ip netns exec $hub "$ringwake" bench check --bootstrap-server 10.77.0.1:9092,10.77.0.2:9092,10.77.0.3:9092 \
    --rate 1000 --duration 600 2>"$work/checker.log" &
checker=$!
started+=("$checker")
await "Checking" 0
for node in 1 2 3; do
    fenced=$(count "broker $node is fenced")
    back=$(count "broker $node is in service")
    if ((node == 2)); then
        # Brokers 1 and 3 still reach each other, and the checker reaches all three.
        cut=(ip -n "ringwake-$$-2" route add blackhole 10.77.0.0/25 metric 1)
        mend=(ip -n "ringwake-$$-2" route delete blackhole 10.77.0.0/25)
    else
        cut=(ip -n "$hub" link set "port$node" nomaster)
        mend=(ip -n "$hub" link set "port$node" master bridge0)
    fi
    began=$(date +%s%3N)
    "${cut[@]}"
    await "broker $node is fenced" "$fenced"
    echo "broker $node was replaced $(($(date +%s%3N) - began)) ms after it was cut off"
    sleep 2
    "${mend[@]}"
    await "broker $node is in service" "$back"
    sleep 3
done
kill -INT $checker
wait $checker || { cat "$work"/*.log >&2; exit 1; }
echo "namespaces: 1 passed, 0 failed"
