#!/usr/bin/env bash
# kcat and the Java client against `ringwake dev`, run by an ordinary user. Needs kcat, strace, a JDK and Maven.
#   clients.sh PATH_TO_RINGWAKE
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
work=$(mktemp -d)
trap 'kill "${dev:-}" 2>/dev/null && wait; rm -rf "$work"' EXIT
cp "$1" "$work/ringwake"
chmod 777 "$work"
cd "$work"

passed=0
expect() {
    [[ $2 == "$3" ]] || { echo "$1: expected '$2', found '$3'" >&2; exit 1; }
    passed=$((passed + 1))
}

as_user=()
[[ $EUID == 0 ]] && as_user=(setpriv --reuid=65534 --regid=65534 --clear-groups)
port=11092
broker=127.0.0.1:$port
touch dev.log
"${as_user[@]}" ./ringwake dev --port $port >dev.log 2>&1 &
dev=$!
until grep -q bootstrap.servers dev.log; do
    kill -0 $dev || { cat dev.log >&2; exit 1; }
    sleep 0.1
done

expect "kcat lists the brokers" 3 "$(kcat -b $broker -L | grep -c '^  broker ')"
for codec in none gzip snappy lz4 zstd; do
    seq 0 999 | kcat -b $broker -P -t "kcat-$codec" -z $codec
    expect "kcat, $codec" "$(seq 600 999)" "$(kcat -b $broker -C -t "kcat-$codec" -p 0 -o 600 -e -q)"
done
expect "kcat reads from the end" 999 "$(kcat -b $broker -C -t kcat-none -o -1 -e -q)"

mvn -q -B -f "$here/pom.xml" dependency:copy-dependencies -DoutputDirectory="$work/jars"
javac -Xlint:all,-path,-classfile -Werror -cp 'jars/*' -d classes "$here/JavaClient.java"
expect "the Java client" 0 "$(java -cp 'jars/*:classes' JavaClient $broker >&2; echo $?)"

refusal=$(strace -f -qq -o /dev/null -e inject=io_uring_setup:error=EPERM ./ringwake serve 2>&1 || true)
expect "without io_uring, the fix is named" 1 "$(grep -c 'io_uring is unavailable.*seccomp' <<<"$refusal")"
echo "clients: $passed passed, 0 failed"
