package outside;

import java.util.Collection;
import java.util.HashMap;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;

/** A consumer in a group, which counts the partitions that are taken from it. */
final class Member implements ConsumerRebalanceListener {
  final KafkaConsumer<byte[], byte[]> consumer;
  int revoked;
  /** Those taken without warning, because the coordinator no longer knew the member. */
  int lost;

  /** The instance is null unless the member is static. */
  Member(Cluster cluster, String group, Assignor assignor, String instance) {
    var settings = new HashMap<>(assignor.settings());
    settings.put("group.id", group);
    if (instance != null) {
      settings.put("group.instance.id", instance);
    }
    consumer = cluster.consumer(settings);
  }

  @Override
  public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

  @Override
  public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
    revoked += partitions.size();
  }

  @Override
  public void onPartitionsLost(Collection<TopicPartition> partitions) {
    lost += partitions.size();
  }
}
