package outside;

import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/** A source connector. Each task counts on from its stored offset, under a key of its own. */
public final class Counter extends SourceConnector {
  static final String TOPIC = "connect-out";

  @Override
  public String version() {
    return "1";
  }

  @Override
  public ConfigDef config() {
    return new ConfigDef();
  }

  @Override
  public Class<? extends Task> taskClass() {
    return Counting.class;
  }

  @Override
  public List<Map<String, String>> taskConfigs(int tasks) {
    return IntStream.range(0, tasks).mapToObj(task -> Map.of("key", "task" + task)).toList();
  }

  @Override
  public void start(Map<String, String> settings) {}

  @Override
  public void stop() {}

  /** One task. */
  public static final class Counting extends SourceTask {
    private String key;
    private long count;

    @Override
    public String version() {
      return "1";
    }

    @Override
    public void start(Map<String, String> settings) {
      key = settings.get("key");
      var offset = context.offsetStorageReader().offset(Map.of("key", key));
      count = offset == null ? 0 : (Long) offset.get("count");
    }

    @Override
    public List<SourceRecord> poll() throws InterruptedException {
      // Each poll is a transaction. Unpaced, they would take the cores from a worker that is starting.
      Thread.sleep(100);
      count++;
      return List.of(new SourceRecord(Map.of("key", key), Map.of("count", count), TOPIC,
          Schema.STRING_SCHEMA, key, Schema.INT64_SCHEMA, count));
    }

    @Override
    public void stop() {}
  }
}
