#!/usr/bin/env bash
# Installs the outside clients from their registries into target/outside/. Versions are pinned in pom.xml,
# python/requirements.txt and go/go.mod. Needs a JDK, Maven, Python 3.11 with venv, and Go or micromamba.
#   install.sh [jars] [venv] [go]     all three if none is named
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"

# Apache Kafka's client, tools, server, Streams and Connect.
install_jars() {
    mvn -q -B -f "$here/pom.xml" dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory="$outside/jars"
}

# kafka-python, librdkafka inside confluent-kafka, and the linters.
install_venv() {
    python3 -m venv "$outside/venv"
    "$outside/venv/bin/pip" install -q --disable-pip-version-check -r "$here/python/requirements.txt"
}

# franz-go, and a compiler for it if the machine's is too old, as Debian 12's is.
install_go() {
    mkdir "$outside/go"
    if ! go -C "$here/go" list -m >/dev/null 2>&1; then
        local version
        version=$(sed -n 's/^go \([0-9]*\.[0-9]*\).*/\1/p' "$here/go/go.mod")
        if ! command -v micromamba >/dev/null; then
            echo "franz-go needs Go $version: put that on PATH, or micromamba to install it" >&2
            exit 1
        fi
        micromamba create -q -y -p "$outside/go/compiler" -c conda-forge "go-nocgo=$version"
        hash -r
    fi
    go -C "$here/go" mod download
}

declare -A pins=([jars]=pom.xml [venv]=python/requirements.txt [go]=go/go.mod)
(($#)) || set -- jars venv go
mkdir -p "$outside"
# Two tests may ask at once.
exec 9>"$outside/lock"
flock 9
for part; do
    pinned=$here/${pins[$part]:?is not jars, venv or go}
    # The copy is made last, so an interrupted installation is done again.
    cmp -s "$pinned" "$outside/$part/installed" && continue
    rm -rf "${outside:?}/$part"
    "install_$part" >&2
    cp "$pinned" "$outside/$part/installed"
done
