package outside;

import static outside.Checks.eventually;

import java.time.Duration;
import java.time.Instant;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The steps that workflows share. */
final class Cluster {
  final Admin admin;
  final String bootstrap;

  Cluster(String bootstrap) {
    this.bootstrap = bootstrap;
    admin = Admin.create(settings(Map.of()));
  }

  Map<String, Object> settings(Map<String, ?> more) {
    Map<String, Object> settings = new HashMap<>(more);
    settings.put("bootstrap.servers", bootstrap);
    return settings;
  }

  KafkaProducer<byte[], byte[]> producer(String codec) {
    var settings = settings(Map.of("compression.type", codec, "max.request.size", 6_000_000));
    return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
  }

  KafkaConsumer<byte[], byte[]> consumer(Map<String, ?> more) {
    var settings = settings(more);
    settings.putAll(Map.of("auto.offset.reset", "earliest", "enable.auto.commit", false, "fetch.max.wait.ms", 50));
    return new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
  }

  void create(String topic, int partitions, Map<String, String> settings) throws Exception {
    admin.createTopics(List.of(new NewTopic(topic, partitions, (short) 3).configs(settings))).all().get();
    eventually(List.of(0L, 0L), () -> bounds(topic));
  }

  int partitionCount(String topic) throws Exception {
    return admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions().size();
  }

  /** The start and end offsets of partition 0. */
  List<Long> bounds(String topic) throws Exception {
    var place = new TopicPartition(topic, 0);
    var start = admin.listOffsets(Map.of(place, OffsetSpec.earliest())).partitionResult(place);
    var end = admin.listOffsets(Map.of(place, OffsetSpec.latest())).partitionResult(place);
    return List.of(start.get().offset(), end.get().offset());
  }

  void write(String topic, int partition, String codec, List<Entry> entries) throws Exception {
    try (var producer = producer(codec)) {
      for (var send : entries.stream().map(entry -> producer.send(entry.to(topic, partition))).toList()) {
        send.get();
      }
    }
  }

  /** All of partition 0, by offset. */
  Map<Long, Entry> read(String topic, String rack) throws Exception {
    return read(topic, Map.of("client.rack", rack));
  }

  Map<Long, Entry> read(String topic, Map<String, ?> settings) throws Exception {
    var place = new TopicPartition(topic, 0);
    long end = bounds(topic).get(1);
    Map<Long, Entry> found = new TreeMap<>();
    Instant deadline = Instant.now().plus(Checks.DEADLINE);
    try (var consumer = consumer(settings)) {
      consumer.assign(List.of(place));
      while (consumer.position(place) < end && Instant.now().isBefore(deadline)) {
        consumer.poll(Duration.ofMillis(100)).forEach(record -> found.put(record.offset(), Entry.of(record)));
      }
    }
    return found;
  }
}
