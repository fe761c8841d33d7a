package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;

import java.util.Map;
import java.util.Properties;
import java.util.TreeMap;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.IntPredicate;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/** Kafka Streams counts words exactly once, through a repartition topic and a changelog. */
final class Streams {
  private static final int PARTITIONS = 3;
  private static final int WORDS = 7;

  private Streams() {}

  static void run(Transactions test) throws Exception {
    test.cluster.create("streams-in", PARTITIONS, Map.of());
    test.cluster.create("streams-out", 1, Map.of());
    Map<String, Integer> written = new TreeMap<>();
    var faultsOver = new AtomicBoolean();
    var feeder = new FutureTask<>(() -> feed(test, written, number -> !faultsOver.get()));
    KafkaStreams first = start(test);
    new Thread(feeder).start();
    new Faults(test, "streams").run();
    faultsOver.set(true);
    feeder.get();
    eventually(written, () -> test.counts("streams-out"));
    stop(first);

    // The store is in memory, so a second instance has only the changelog to count on from.
    feed(test, written, number -> number < WORDS);
    KafkaStreams second = start(test);
    eventually(written, () -> test.counts("streams-out"));
    stop(second);
    expect(written, test.counts("streams-out"));
  }

  private static Void feed(Transactions test, Map<String, Integer> written, IntPredicate goesOn) throws Exception {
    try (var producer = test.cluster.producer("none")) {
      for (int number = 0; goesOn.test(number); number++) {
        String word = "word" + number % WORDS;
        producer.send(new Entry(null, word, System.currentTimeMillis()).to("streams-in", number % PARTITIONS)).get();
        written.merge(word, 1, Integer::sum);
      }
    }
    return null;
  }

  private static KafkaStreams start(Transactions test) {
    var builder = new StreamsBuilder();
    builder.<String, String>stream("streams-in")
        .groupBy((key, word) -> word)
        .count(Materialized.as(Stores.inMemoryKeyValueStore("counts")))
        .toStream()
        .mapValues(count -> count.toString())
        .to("streams-out");
    var settings = new Properties();
    settings.putAll(test.cluster.settings(Map.of(
        "application.id", "streams",
        "processing.guarantee", "exactly_once_v2",
        "state.dir", test.directory.resolve("streams").toString(),
        "default.key.serde", Serdes.StringSerde.class,
        "default.value.serde", Serdes.StringSerde.class,
        // With no cache, every step of every count is written.
        "statestore.cache.max.bytes", 0)));
    var streams = new KafkaStreams(builder.build(), settings);
    streams.start();
    return streams;
  }

  private static void stop(KafkaStreams streams) {
    var leaving = CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP);
    expect(true, streams.close(leaving.withTimeout(Checks.DEADLINE)));
  }
}
