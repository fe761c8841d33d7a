import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client, with default settings, against the cluster in the first argument. */
public final class JavaClient {
  private static final int RECORDS = 2000;
  private static final long FIRST_TIMESTAMP = 1_700_000_000_000L;

  private JavaClient() {}

  /** Exits with an exception if anything is wrong. */
  public static void main(String[] arguments) throws Exception {
    Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0]);
    try (Admin admin = Admin.create(settings)) {
      expect(3, admin.describeCluster().nodes().get().size());
      admin.createTopics(List.of(new NewTopic("java", 6, (short) 3))).all().get();
      var topic = admin.describeTopics(List.of("java")).allTopicNames().get().get("java");
      expect(6, topic.partitions().size());
      roundTrip(settings, new TopicPartition("java", 5));
      for (String codec : List.of("gzip", "snappy", "lz4", "zstd")) {
        var compressing = new HashMap<>(settings);
        compressing.put("compression.type", codec);
        roundTrip(compressing, new TopicPartition("java-" + codec, 0));
      }
      expect(true, admin.listTopics().names().get().contains("java-zstd"));
      admin.deleteTopics(List.of("java")).all().get();
    }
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

  private static void expect(Object expected, Object found) {
    if (!Objects.equals(expected, found)) {
      throw new AssertionError("expected " + expected + ", found " + found);
    }
  }
}
