#!/usr/bin/env bash
# Checks the alert rules, and a real broker's metrics, with Prometheus's promtool. Needs curl.
#   alerts.sh PATH_TO_RINGWAKE
# The brokers use the three ports from PORT (12292), the three from 16 above, and those 10000 above the first.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
# shellcheck source=tools/tests/outside/cluster.sh
source "$here/cluster.sh"
ringwake=$(readlink -f "${1:?name a ringwake binary}")
rules=$here/../../packaging/prometheus
port=${PORT:-12292}
work=$(readlink -f "$(mktemp -d)")
trap 'cluster_kill "$work/cluster"; rm -rf "$work"' EXIT

# Debian's package is only unpacked, since installing it would start a server.
PATH=$PATH:$outside/prometheus/usr/bin
if ! command -v promtool >/dev/null; then
    (cd "$work" && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; })
    mkdir -p "$outside"
    dpkg-deb --extract "$work"/*.deb "$outside/prometheus"
fi

promtool check rules "$rules/alerts.yml"
promtool test rules "$rules/alerts.test.yml"
diff <(grep -oP -- '- alert: \K\w+' "$rules/alerts.yml" | sort) \
    <(grep -oP 'alertname: \K\w+' "$rules/alerts.test.yml" | sort -u)

cluster_configure "$work/cluster" "$port" offsets.topic.num.partitions=1
for node in 1 2 3; do
    echo "metrics.listener=127.0.0.1:$((port + 15 + node))" >>"$work/cluster/$node/server.properties"
done
cluster_run "$work/cluster" "$port" "$ringwake" serve
# Some metrics appear only with a topic, a follower or a group.
export RINGWAKE_BOOTSTRAP_SERVER=127.0.0.1:$port
"$ringwake" topic create watched --partitions 3
seq 10 | "$ringwake" produce watched
"$ringwake" consume watched --group readers --count 1 >/dev/null

for _ in $(seq 50); do
    for node in 1 2 3; do
        curl --silent --show-error --fail --noproxy '*' "http://127.0.0.1:$((port + 15 + node))/metrics" >"$work/$node.metrics"
    done
    missing=$(comm -23 <(grep -oP 'ringwake_\w+' "$rules/alerts.yml" | sort -u) \
        <(grep -ohP '^ringwake_\w+' "$work"/*.metrics | sort -u))
    [[ $missing ]] || break
    sleep 0.2
done
if [[ $missing ]]; then
    echo "the rules name metrics that no broker has: $missing" >&2
    exit 1
fi
for page in "$work"/*.metrics; do promtool check metrics <"$page"; done
echo "alerts: the rules and the metrics passed"
