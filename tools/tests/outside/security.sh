#!/usr/bin/env bash
# The Java client, librdkafka and franz-go, by every protocol and mechanism, and Kafka's tools for users, ACLs and
# quotas. Needs openssl and what install.sh needs.
#   security.sh PATH_TO_RINGWAKE
# The broker uses the four ports from PORT (12192), and one 10000 above.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
ringwake=$(readlink -f "${1:?name a ringwake binary}")
port=${PORT:-12192}
work=$(mktemp -d)
clean_up() {
    if [[ -n ${broker:-} ]]; then kill "$broker" 2>/dev/null && wait; fi
    rm -rf "$work"
}
trap clean_up EXIT
"$here/install.sh"
go -C "$here/go" build -o "$outside/bin/" ./visit
javac -proc:none -d "$outside/classes" "$here/java/Visit.java"
cd "$work"

# issue FILE AUTHORITY SUBJECT DAYS
issue() {
    openssl req -new -newkey rsa:2048 -noenc -keyout "$1.pem" -subj "$3" -addext subjectAltName=IP:127.0.0.1 2>/dev/null >request
    openssl x509 -req -in request -CA "$2.pem" -CAkey "$2.key" -copy_extensions copy -days "$4" 2>/dev/null >>"$1.pem"
}
for authority in ours foreign; do
    openssl req -x509 -newkey rsa:2048 -noenc -keyout $authority.key -out $authority.pem -subj /CN=authority 2>/dev/null
done
issue broker ours /CN=broker 1
issue alice ours /O=Example/CN=alice 1
issue expired ours /O=Example/CN=alice -1
issue forged foreign /O=Example/CN=alice 1

cat >server.properties <<END
listeners=SSL://127.0.0.1:$port,MUTUAL://127.0.0.1:$((port + 1)),SASL_PLAINTEXT://127.0.0.1:$((port + 2)),SASL_SSL://127.0.0.1:$((port + 3))
listener.security.protocol.map=MUTUAL:SSL
listener.name.mutual.ssl.client.auth=required
ssl.keystore.type=PEM
ssl.keystore.location=broker.pem
ssl.truststore.type=PEM
ssl.truststore.location=ours.pem
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
sasl.initial.user=admin
sasl.initial.password=admin-password
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:admin
END
touch log
"$ringwake" serve server.properties 2>log &
broker=$!
until grep -q "is ready for clients" log; do
    kill -0 $broker || { cat log >&2; exit 1; }
    sleep 0.1
done
"$outside/venv/bin/python" -B "$here/python/secured.py" "$port" "$outside/bin/visit" || { tail -n 30 log >&2; exit 1; }
