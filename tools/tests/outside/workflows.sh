#!/usr/bin/env bash
# The clients' workflows against a running cluster of three brokers that has the settings in broker.properties.
#   workflows.sh BOOTSTRAP                        every client
#   workflows.sh BOOTSTRAP CLIENT [WORKFLOW...]   java, franz-go, librdkafka, kafka-python or kafka-tools
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
bootstrap=${1:?name a bootstrap address}
clients=(java franz-go librdkafka kafka-python kafka-tools)
(($# == 1)) || clients=("$2")
workflows=("${@:3}")

run() {
    local command
    case $1 in
        java)
            javac -proc:none -d "$outside/classes" "$here"/java/*.java || return
            # The workflows provoke errors, which the client would log.
            read -ra command <<<"java $JAVA_FLAGS -Dlog4j2.level=OFF outside.Workflows"
            ;;
        franz-go)
            go -C "$here/go" build -o "$outside/bin/" ./workflows || return
            command=("$outside/bin/workflows")
            ;;
        *) command=("$outside/venv/bin/python" -B "$here/python/with_${1//-/_}.py") ;;
    esac
    timeout --verbose --foreground 600 "${command[@]}" "$bootstrap" "${workflows[@]}"
}

"$here/install.sh"
status=0
for client in "${clients[@]}"; do
    run "$client" || status=1
done
exit $status
