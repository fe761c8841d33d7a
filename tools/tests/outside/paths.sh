# shellcheck shell=bash
# Sourced: says where install.sh puts the clients, and how to run them from there.
outside=$(readlink -m "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../../../target/outside")
PATH=$outside/go/compiler/bin:$PATH
export CGO_ENABLED=0
export CLASSPATH="$outside/classes:$outside/jars/*"
# These JVMs end before the optimizing compiler would pay for itself.
export JAVA_FLAGS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
