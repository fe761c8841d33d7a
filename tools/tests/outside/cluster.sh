# shellcheck shell=bash
# Sourced: three brokers on loopback, whether Kafka's or Ringwake's. DIR/NODE/ holds each one's server.properties,
# command, data, log and pid.

# cluster_configure DIR PORT [KEY=VALUE...], where {node} in a value stands for the node's id.
cluster_configure() {
    local dir=$1 port=$2 node client
    shift 2
    for node in 1 2 3; do
        client=$((port + node - 1))
        if (: <>"/dev/tcp/127.0.0.1/$client") 2>/dev/null; then
            echo "port $client is in use" >&2
            return 1
        fi
        mkdir -p "$dir"
        mkdir "$dir/$node"
        printf '%s\n' \
            "node.id=$node" \
            "process.roles=broker,controller" \
            "listeners=PLAINTEXT://127.0.0.1:$client,CONTROLLER://127.0.0.1:$((client + 10000))" \
            "advertised.listeners=PLAINTEXT://127.0.0.1:$client" \
            "controller.listener.names=CONTROLLER" \
            "controller.quorum.voters=1@127.0.0.1:$((port + 10000)),2@127.0.0.1:$((port + 10001)),3@127.0.0.1:$((port + 10002))" \
            "log.dirs=$dir/$node/data" \
            "default.replication.factor=3" \
            "min.insync.replicas=2" \
            "offsets.topic.replication.factor=3" \
            "${@//\{node\}/$node}" >"$dir/$node/server.properties"
    done
}

# cluster_run DIR PORT COMMAND...: runs the command on each node's properties, and returns once all three serve.
cluster_run() {
    local dir=$1 port=$2 node deadline=$((SECONDS + 180))
    shift 2
    for node in 1 2 3; do
        printf '%s\n' "$@" >"$dir/$node/command"
        node_start "$dir/$node"
    done
    for node in 1 2 3; do
        until (($(brokers_listed $((port + node - 1))) == 3)); do
            if ((SECONDS > deadline)) || ! cluster_is_running "$dir"; then
                tail -n 20 "$dir"/[123]/log >&2
                echo "the brokers did not start" >&2
                cluster_kill "$dir"
                return 1
            fi
            sleep 0.2
        done
    done
}

# cluster_is_running DIR
cluster_is_running() {
    local node
    for node in 1 2 3; do kill -0 "$(<"$1/$node/pid")" 2>/dev/null || return 1; done
}

# cluster_kill DIR: returns once the ports are free.
cluster_kill() {
    local home
    for home in "$1"/[123]; do node_kill "$home" || true; done
}

# node_start DIR/NODE: runs the command that cluster_run was given.
node_start() {
    local command
    mapfile -t command <"$1/command"
    "${command[@]}" "$1/server.properties" </dev/null >>"$1/log" 2>&1 &
    echo $! >"$1/pid"
    disown
}

# node_kill DIR/NODE: fails if the broker had ended already.
node_kill() {
    local pid
    [[ -f $1/pid ]] || return 1
    pid=$(<"$1/pid")
    rm "$1/pid"
    # The id may since have gone to another process.
    grep -qsF "$1/server.properties" "/proc/$pid/cmdline" || return 1
    kill -KILL "$pid"
    while (($(find "/proc/$pid/task" -mindepth 1 -maxdepth 1 2>/dev/null | wc -l) > 1)); do sleep 0.05; done
}

# brokers_listed PORT: how many brokers a version 0 Metadata answer names, or 0 if none comes.
brokers_listed() {
    local count
    count=$({
        exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
        printf '\0\0\0\x0e\0\x03\0\0\0\0\0\0\xff\xff\0\0\0\0' >&3
        timeout 5 od -An -j8 -N4 -tu4 --endian=big <&3
    } 2>/dev/null) || true
    echo $((count))
}
