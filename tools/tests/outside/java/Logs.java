package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;
import static outside.Checks.expectRefusal;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.concurrent.Future;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.AlterConfigOp.OpType;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.InvalidPartitionsException;
import org.apache.kafka.common.errors.OffsetOutOfRangeException;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;
import org.apache.kafka.common.record.TimestampType;

/** Workflows on a topic and its records. */
record Logs(Cluster cluster, String topic) {
  private static final long HOUR_MS = 3_600_000;

  void records() throws Exception {
    cluster.create(topic, 1, Map.of());
    long now = System.currentTimeMillis();
    List<Entry> sent = List.of(
        new Entry("key", "value", now, header("twice", "1"), header("twice", "\0\377"), header("empty", "")),
        new Entry(null, "no key", now - 5000),
        new Entry("no value", null, now + 1),
        new Entry("", "", now),
        new Entry(null, null, now, header("null", null)));
    cluster.write(topic, 0, "none", sent);
    for (String rack : List.of("", "rack-1", "rack-2", "rack-3")) {
      expect(from(0, sent), cluster.read(topic, rack));
    }
  }

  void appendTime() throws Exception {
    cluster.create(topic, 1, Map.of("message.timestamp.type", "LogAppendTime"));
    try (var producer = cluster.producer("lz4")) {
      long before = System.currentTimeMillis();
      long stamped = producer.send(new Entry("key", "value", 1000).to(topic, 0)).get().timestamp();
      expect(true, before <= stamped && stamped <= System.currentTimeMillis());
      var stored = new Entry("key", "value", stamped, TimestampType.LOG_APPEND_TIME, List.of());
      expect(Map.of(0L, stored), cluster.read(topic, ""));
    }
  }

  /** The limit is raised while the topic is in use. */
  void largeRecord() throws Exception {
    cluster.create(topic, 1, Map.of());
    byte[] value = new byte[5_000_000];
    new Random(1).nextBytes(value);
    var sent = new Entry("large", Entry.text(value), System.currentTimeMillis());
    try (var producer = cluster.producer("none")) {
      expectRefusal(RecordTooLargeException.class, producer.send(sent.to(topic, 0)));
      alter(OpType.SET, "max.message.bytes", "6000000").get();
      eventually(0L, () -> producer.send(sent.to(topic, 0)).get().offset());
    }
    expect(Map.of(0L, sent), cluster.read(topic, ""));
  }

  void settings() throws Exception {
    cluster.create(topic, 1, Map.of("retention.ms", "86400000"));
    eventually(Map.of("retention.ms", "86400000"), this::ownSettings);
    alter(OpType.APPEND, "cleanup.policy", "compact").get();
    eventually(Map.of("retention.ms", "86400000", "cleanup.policy", "delete,compact"), this::ownSettings);
    alter(OpType.SUBTRACT, "cleanup.policy", "delete").get();
    alter(OpType.DELETE, "retention.ms", null).get();
    eventually(Map.of("cleanup.policy", "compact"), this::ownSettings);
    expectRefusal(InvalidConfigurationException.class, alter(OpType.SET, "retention.ms", "soon"));
    expectRefusal(InvalidConfigurationException.class, alter(OpType.SET, "no.such.setting", "1"));
  }

  void morePartitions() throws Exception {
    cluster.create(topic, 2, Map.of());
    cluster.admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(5))).all().get();
    eventually(5, () -> cluster.partitionCount(topic));
    cluster.write(topic, 4, "none", numbered(1, System.currentTimeMillis()));
    var fewer = cluster.admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(3)));
    expectRefusal(InvalidPartitionsException.class, fewer.all());
  }

  void deleteRecords() throws Exception {
    cluster.create(topic, 1, Map.of());
    List<Entry> sent = numbered(10, System.currentTimeMillis());
    cluster.write(topic, 0, "none", sent);
    var place = new TopicPartition(topic, 0);
    var deleted = cluster.admin.deleteRecords(Map.of(place, RecordsToDelete.beforeOffset(7)));
    expect(7L, deleted.lowWatermarks().get(place).get().lowWatermark());
    expect(List.of(7L, 10L), cluster.bounds(topic));
    for (String rack : List.of("rack-1", "rack-2", "rack-3")) {
      expect(from(7, sent.subList(7, 10)), cluster.read(topic, rack));
    }
    var pastTheEnd = cluster.admin.deleteRecords(Map.of(place, RecordsToDelete.beforeOffset(11)));
    expectRefusal(OffsetOutOfRangeException.class, pastTheEnd.all());
  }

  /** Retention is shortened while the topic is in use. */
  void retention() throws Exception {
    cluster.create(topic, 1, Map.of("retention.ms", "-1"));
    List<Entry> old = numbered(10, System.currentTimeMillis() - 2 * HOUR_MS);
    cluster.write(topic, 0, "none", old);
    expect(from(0, old), cluster.read(topic, ""));
    alter(OpType.SET, "retention.ms", "" + HOUR_MS).get();
    eventually(List.of(10L, 10L), () -> cluster.bounds(topic));
    List<Entry> fresh = numbered(5, System.currentTimeMillis());
    cluster.write(topic, 0, "none", fresh);
    expect(from(10, fresh), cluster.read(topic, ""));
  }

  void compaction(String codec, boolean keepTombstones) throws Exception {
    cluster.create(topic, 1, Map.of(
        "cleanup.policy", "compact",
        "segment.ms", "100",
        "min.cleanable.dirty.ratio", "0",
        "delete.retention.ms", "" + (keepTombstones ? HOUR_MS : 0)));
    long now = System.currentTimeMillis();
    List<Entry> sent = new ArrayList<>();
    for (int number = 0; number < 30; number++) {
      sent.add(new Entry("" + number % 10, ("value " + number).repeat(20), now, header("number", "" + number)));
    }
    for (int key = 0; key < 5; key++) {
      sent.add(new Entry("" + key, null, now));
    }
    cluster.write(topic, 0, codec, sent);
    // Each replica compacts its own copy.
    for (String rack : List.of("rack-1", "rack-2", "rack-3")) {
      eventually(from(25, sent.subList(25, keepTombstones ? 35 : 30)), () -> {
        // The newest segment is never compacted, and only a write closes it.
        cluster.write(topic, 0, "none", List.of(new Entry("filler", "", System.currentTimeMillis())));
        Map<Long, Entry> found = cluster.read(topic, rack);
        found.values().removeIf(entry -> entry.key().equals("filler"));
        return found;
      });
    }
  }

  private Future<Void> alter(OpType operation, String key, String value) {
    var change = new AlterConfigOp(new ConfigEntry(key, value), operation);
    return cluster.admin.incrementalAlterConfigs(Map.of(resource(), List.of(change))).all();
  }

  private Map<String, String> ownSettings() throws Exception {
    return cluster.admin.describeConfigs(List.of(resource())).all().get().get(resource()).entries().stream()
        .filter(entry -> entry.source() == ConfigEntry.ConfigSource.DYNAMIC_TOPIC_CONFIG)
        .collect(Collectors.toMap(ConfigEntry::name, ConfigEntry::value));
  }

  private ConfigResource resource() {
    return new ConfigResource(ConfigResource.Type.TOPIC, topic);
  }

  static List<Entry> numbered(int count, long timestamp) {
    return IntStream.range(0, count).mapToObj(number -> new Entry("key", "" + number, timestamp)).toList();
  }

  private static Map<Long, Entry> from(long firstOffset, List<Entry> entries) {
    Map<Long, Entry> byOffset = new TreeMap<>();
    entries.forEach(entry -> byOffset.put(firstOffset + byOffset.size(), entry));
    return byOffset;
  }

  private static Header header(String key, String value) {
    return new RecordHeader(key, Entry.bytes(value));
  }
}
