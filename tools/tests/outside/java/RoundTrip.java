package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Producing, looking up and consuming with default settings, in every codec. */
final class RoundTrip {
  private static final int RECORDS = 2000;
  private static final long FIRST_TIMESTAMP = System.currentTimeMillis() - RECORDS;

  private RoundTrip() {}

  static void run(Cluster cluster, String name) throws Exception {
    Admin admin = cluster.admin;
    expect(3, admin.describeCluster().nodes().get().size());
    cluster.create(name, 6, Map.of());
    eventually(6, () -> cluster.partitionCount(name));
    roundTrip(cluster.settings(Map.of()), new TopicPartition(name, 5));
    // These topics are made on first use.
    for (String codec : List.of("gzip", "snappy", "lz4", "zstd")) {
      var compressing = cluster.settings(Map.of("compression.type", codec));
      roundTrip(compressing, new TopicPartition(name + "-" + codec, 0));
    }
    eventually(true, () -> admin.listTopics().names().get().contains(name + "-zstd"));
    admin.deleteTopics(List.of(name)).all().get();
  }

  private static void roundTrip(Map<String, Object> settings, TopicPartition place)
      throws Exception {
    var serializer = new StringSerializer();
    try (var producer = new KafkaProducer<>(settings, serializer, serializer)) {
      List<Future<RecordMetadata>> sends = new ArrayList<>();
      for (int number = 0; number < RECORDS; number++) {
        long time = FIRST_TIMESTAMP + number;
        sends.add(producer.send(
            new ProducerRecord<>(place.topic(), place.partition(), time, "key", value(number))));
      }
      for (int number = 0; number < RECORDS; number++) {
        expect((long) number, sends.get(number).get().offset());
      }
    }
    var deserializer = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, deserializer, deserializer)) {
      expect((long) RECORDS, consumer.endOffsets(List.of(place)).get(place));
      expect(77L, consumer.offsetsForTimes(Map.of(place, FIRST_TIMESTAMP + 77)).get(place).offset());
      consumer.assign(List.of(place));
      consumer.seek(place, 500);
      for (int next = 500; next < RECORDS; ) {
        var records = consumer.poll(Duration.ofSeconds(30));
        expect(false, records.isEmpty());
        for (var record : records) {
          expect(value(next++), record.value());
        }
      }
    }
  }

  private static String value(int number) {
    return number + " compressible".repeat(10);
  }
}
