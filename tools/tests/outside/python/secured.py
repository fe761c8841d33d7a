"""Three clients against the listeners of security.sh, in its directory: secured.py FIRST_PORT GO_VISIT"""

import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition

from checks import DEADLINE_S, expect

TOPIC = "visits"
LISTENERS = ["SSL", "MUTUAL", "SASL_PLAINTEXT", "SASL_SSL"]
MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
JAVA = ["java", *os.environ.get("JAVA_FLAGS", "").split(), "-Dlog4j2.level=OFF"]


@dataclass
class Visitor:
    listener: str
    mechanism: str = ""
    user: str = "bob"
    password: str = "bob-password"
    keystore: str = ""
    truststore: str = "ours.pem"

    def settings(self, is_java: bool) -> dict[str, str]:
        address = f"127.0.0.1:{int(sys.argv[1]) + LISTENERS.index(self.listener)}"
        settings = {"bootstrap.servers": address, "security.protocol": self.listener.replace("MUTUAL", "SSL")}
        if is_java:
            module = "plain.PlainLoginModule" if self.mechanism == "PLAIN" else "scram.ScramLoginModule"
            jaas = f'org.apache.kafka.common.security.{module} required username="{self.user}"'
            login = {"sasl.jaas.config": f'{jaas} password="{self.password}";'}
            identity = {"ssl.keystore.type": "PEM", "ssl.keystore.location": self.keystore}
            settings |= {"ssl.truststore.type": "PEM", "ssl.truststore.location": self.truststore}
        else:
            login = {"sasl.username": self.user, "sasl.password": self.password}
            identity = {"ssl.key.location": self.keystore, "ssl.certificate.location": self.keystore}
            settings |= {"ssl.ca.location": self.truststore}
        login["sasl.mechanism"] = self.mechanism
        return settings | (login if self.mechanism else {}) | (identity if self.keystore else {})

    def file(self, name: str, is_java: bool) -> str:
        Path(name).write_text("".join(f"{key}={value}\n" for key, value in self.settings(is_java).items()))
        return name


BOB = Visitor("SASL_SSL", "SCRAM-SHA-512")
ADMIN = replace(BOB, user="admin", password="admin-password")
# Each with part of what Java, librdkafka and franz-go say.
VISITS: list[tuple[Visitor, tuple[str, str, str]]] = [
    *((Visitor(listener, way), ("ok", "ok", "ok")) for listener in LISTENERS[2:] for way in MECHANISMS),
    (Visitor("SSL"), ("ok", "ok", "ok")),
    (Visitor("MUTUAL", keystore="alice.pem"), ("ok", "ok", "ok")),
    *(
        (
            replace(BOB, mechanism=way, password="wrong"),
            ("SaslAuthenticationException", "invalid credentials", "SASL_AUTHENTICATION_FAILED"),
        )
        for way in MECHANISMS
    ),
    (Visitor("MUTUAL", keystore="expired.pem"), ("SslAuthenticationException", "expired", "expired")),
    (Visitor("MUTUAL", keystore="forged.pem"), ("SslAuthenticationException", "alert", "tls: ")),
    (Visitor("MUTUAL"), ("SslAuthenticationException", "required", "required")),
    (Visitor("SSL", truststore="foreign.pem"), ("SslAuthenticationException", "verify failed", "unknown authority")),
    (
        replace(BOB, user="nobody", mechanism="PLAIN"),
        ("AuthorizationException", "Topic authorization failed", "AUTHORIZATION_FAILED"),
    ),
]


def output_of(command: list[str]) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S * 3)
    if done.returncode:
        raise AssertionError(f"{command} failed:\n{done.stdout}{done.stderr[-3000:]}")
    return done.stdout.splitlines()


def tool(name: str, arguments: str) -> str:
    access = ["--bootstrap-server", ADMIN.settings(True)["bootstrap.servers"], "--command-config", "admin"]
    return "\n".join(output_of([*JAVA, f"org.apache.kafka.tools.{name}", *access, *arguments.split()]))


def with_librdkafka(visitor: Visitor) -> str:
    outcomes: list[KafkaError | Message] = []
    settings = visitor.settings(False) | {"log_level": "0"}
    producer = Producer({**settings, "error_cb": outcomes.append})
    producer.produce(TOPIC, b"hello", on_delivery=lambda error, message: outcomes.append(error or message))
    deadline = time.monotonic() + DEADLINE_S
    while not outcomes and time.monotonic() < deadline:
        producer.poll(0.05)
    producer.purge()
    if isinstance(written := outcomes[0], KafkaError):
        return written.str()
    consumer = Consumer({**settings, "group.id": "visitors", "enable.auto.commit": False})
    consumer.assign([TopicPartition(TOPIC, 0, written.offset() or 0)])
    read = consumer.poll(DEADLINE_S)
    consumer.close()
    return "ok" if read and read.value() == b"hello" else f"read {read and (read.error() or read.value())!r}"


def prepare() -> None:
    ADMIN.file("admin", is_java=True)
    tool("TopicCommand", f"--create --topic {TOPIC}")
    for user, mechanism in [("bob", MECHANISMS[1]), ("bob", MECHANISMS[2]), ("nobody", MECHANISMS[2])]:
        tool("ConfigCommand", f"--alter --user {user} --add-config {mechanism}=[password=bob-password]")
    principals = " ".join(f"--allow-principal User:{user}" for user in ["bob", "ANONYMOUS", "CN=alice,O=Example"])
    rights = "--producer --consumer --topic vis --group vis --resource-pattern-type prefixed"
    tool("AclCommand", f"--add {principals} {rights}")


def check_quotas_and_removal() -> None:
    tool("ConfigCommand", "--alter --user bob --add-config producer_byte_rate=20000")
    described = tool("ConfigCommand", "--describe --user bob")
    expect([True, True], [text in described for text in ["producer_byte_rate=20000", "SCRAM-SHA-512=iterations=4096"]])
    pauses: list[float] = []
    producer = Producer({**BOB.settings(False), "throttle_cb": lambda event: pauses.append(event.throttle_time)})
    producer.produce(TOPIC, os.urandom(60_000))
    producer.flush(DEADLINE_S)
    expect([2], [round(pause) for pause in pauses])
    listed = tool("AclCommand", f"--list --topic {TOPIC} --resource-pattern-type match")
    expect(True, "principal=User:bob, host=*, operation=WRITE" in listed)
    tool("AclCommand", "--remove --force --topic vis --resource-pattern-type prefixed")
    expect("Broker: Topic authorization failed", with_librdkafka(Visitor("SSL")))


def main() -> None:
    prepare()
    files = {
        is_java: [visitor.file(f"client-{number}-{is_java}", is_java) for number, (visitor, _) in enumerate(VISITS)]
        for is_java in [True, False]
    }
    said = zip(
        output_of([*JAVA, "outside.Visit", TOPIC, *files[True]]),
        [with_librdkafka(visitor) for visitor, _ in VISITS],
        output_of([sys.argv[2], TOPIC, *files[False]]),
        strict=True,
    )
    wrong = [
        f"{visitor}: expected {part!r}, found {line!r}"
        for (visitor, parts), lines in zip(VISITS, said, strict=True)
        for part, line in zip(parts, lines, strict=True)
        if (line != part if part == "ok" else part not in line)
    ]
    expect([], wrong)
    check_quotas_and_removal()
    print(f"security: {len(VISITS) * 3 + 1} passed, 0 failed")


if __name__ == "__main__":
    main()
