#!/usr/bin/env bash
# Starts Ringwake and Apache Kafka, sends both the same requests, and compares the answers.
#   differential.sh PATH_TO_RINGWAKE [TEST_ARGUMENT...]
# The brokers use the six ports from PORT (12192), and those 10000 above.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/cluster.sh
source "$here/cluster.sh"
binary=$(readlink -f "${1:?name a ringwake binary}")
port=${PORT:-12192}
work=$(readlink -f "$(mktemp -d)")
trap 'cluster_kill "$work/kafka"; cluster_kill "$work/ringwake"; rm -rf "$work"' EXIT

"$here/kafka.sh" start "$work/kafka" "$port" group.initial.rebalance.delay.ms=0
cluster_configure "$work/ringwake" $((port + 3)) group.initial.rebalance.delay.ms=0
cluster_run "$work/ringwake" $((port + 3)) "$binary" serve
KAFKA_BOOTSTRAP=127.0.0.1:$port RINGWAKE_BOOTSTRAP=127.0.0.1:$((port + 3)) \
    cargo test --manifest-path "$here/../../../Cargo.toml" --workspace --test differential -- "${@:2}"
cluster_is_running "$work/ringwake"
