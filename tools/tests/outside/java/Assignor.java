package outside;

import java.util.Map;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.common.GroupType;

/** A group protocol with one of its assignors. */
enum Assignor {
  EAGER(GroupType.CLASSIC, "range"),
  COOPERATIVE(GroupType.CLASSIC, "cooperative-sticky"),
  UNIFORM(GroupType.CONSUMER, "uniform"),
  RANGE(GroupType.CONSUMER, "range");

  final GroupType protocol;
  final String wireName;

  Assignor(GroupType protocol, String wireName) {
    this.protocol = protocol;
    this.wireName = wireName;
  }

  Map<String, Object> settings() {
    if (protocol == GroupType.CONSUMER) {
      return Map.of("group.protocol", "consumer", "group.remote.assignor", wireName);
    }
    Class<?> strategy = this == EAGER ? RangeAssignor.class : CooperativeStickyAssignor.class;
    return Map.of(
        "group.protocol", "classic", "partition.assignment.strategy", strategy.getName(), "heartbeat.interval.ms", 200);
  }
}
