package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;
import static outside.Checks.expectRefusal;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ConsumerGroupDescription;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.GroupType;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.errors.GroupNotEmptyException;
import org.apache.kafka.common.errors.GroupSubscribedToTopicException;

/** Workflows of one consumer group, on a topic of the same name. */
final class Groups {
  private static final int PARTITIONS = 4;
  private static final int ROUND_RECORDS = 25;

  private final Cluster cluster;
  private final Admin admin;
  private final String name;
  /** The offsets that members have read, for each partition. */
  private final List<List<Long>> seen = Stream.<List<Long>>generate(ArrayList::new).limit(PARTITIONS).toList();
  private long end;

  Groups(Cluster cluster, String name) throws Exception {
    this.cluster = cluster;
    this.admin = cluster.admin;
    this.name = name;
    cluster.create(name, PARTITIONS, Map.of());
  }

  /** A second member takes half and leaves, and a third resumes where the first stopped. */
  void handover(Assignor assignor) throws Exception {
    Member first = join(assignor, null);
    settle(first);
    advance(first);

    Member second = join(assignor, null);
    settle(first, second);
    expect(assignor == Assignor.EAGER ? 4 : 2, first.revoked);
    advance(first, second);
    expectStable(assignor.protocol, 2);
    expect(assignor.wireName, describe().partitionAssignor());
    var place = Set.of(new TopicPartition(name, 0));
    expectRefusal(GroupNotEmptyException.class, admin.deleteConsumerGroups(List.of(name)).all());
    expectRefusal(GroupSubscribedToTopicException.class, admin.deleteConsumerGroupOffsets(name, place).all());

    second.consumer.close();
    settle(first);
    advance(first);
    first.consumer.close();
    Member third = join(assignor, null);
    advance(third);
    third.consumer.close();

    eventually(GroupState.EMPTY, () -> describe().groupState());
    admin.deleteConsumerGroupOffsets(name, place).all().get();
    expect(Map.of(1, end, 2, end, 3, end), committed());
    admin.deleteConsumerGroups(List.of(name)).all().get();
    expect(List.of(), listed());
    expect(Map.of(), committed());
    expectRefusal(GroupIdNotFoundException.class, admin.deleteConsumerGroups(List.of(name)).all());
  }

  /** Each member restarts in turn and gets its partitions back, unnoticed by the other. */
  void staticMembers(Assignor assignor) throws Exception {
    Member[] members = {join(assignor, "instance-0"), join(assignor, "instance-1")};
    settle(members);
    advance(members);
    for (int number = 0; number < 2; number++) {
      Member other = members[1 - number];
      var share = Set.copyOf(members[number].consumer.assignment());
      int revoked = other.revoked;
      int generation = other.consumer.groupMetadata().generationId();
      members[number].consumer.close();
      members[number] = join(assignor, "instance-" + number);
      advance(members);
      expect(share, members[number].consumer.assignment());
      expect(revoked, other.revoked);
      expect(generation, other.consumer.groupMetadata().generationId());
    }
    Stream.of(members).forEach(member -> member.consumer.close());
  }

  /** The coordinator matches the pattern, against topics made later too. */
  void regex() throws Exception {
    cluster.create(name + "-unmatched", 1, Map.of());
    Member member = new Member(cluster, name, Assignor.UNIFORM, null);
    member.consumer.subscribe(new SubscriptionPattern(name + "(-late)?"), member);
    settle(member);
    advance(member);
    cluster.create(name + "-late", 1, Map.of());
    eventually(List.of(name, name + "-late"), () -> {
      poll(member);
      return member.consumer.assignment().stream().map(TopicPartition::topic).distinct().sorted().toList();
    });
    member.consumer.close();
  }

  /** A rolling upgrade to the newer protocol and back, during which the group is never empty. */
  void migration() throws Exception {
    Member staying = join(Assignor.COOPERATIVE, null);
    settle(staying);
    advance(staying);
    expectStable(GroupType.CLASSIC, 1);
    for (Assignor next : List.of(Assignor.UNIFORM, Assignor.EAGER)) {
      Member leaving = staying;
      staying = join(next, null);
      settle(leaving, staying);
      advance(leaving, staying);
      expectStable(GroupType.CONSUMER, 2);
      leaving.consumer.close();
      settle(staying);
      advance(staying);
      expectStable(next.protocol, 1);
    }
    staying.consumer.close();
  }

  private Member join(Assignor assignor, String instance) {
    Member member = new Member(cluster, name, assignor, instance);
    member.consumer.subscribe(List.of(name), member);
    return member;
  }

  /** Waits until the members have equal shares of all the partitions. */
  private void settle(Member... members) throws Exception {
    eventually(List.of(Collections.nCopies(members.length, PARTITIONS / members.length), (long) PARTITIONS), () -> {
      poll(members);
      var shares = Stream.of(members).map(member -> member.consumer.assignment()).toList();
      return List.of(shares.stream().map(Set::size).toList(), shares.stream().flatMap(Set::stream).distinct().count());
    });
  }

  /** Writes to every partition. The members must then have read each record once, in order, and commit. */
  private void advance(Member... members) throws Exception {
    for (int partition = 0; partition < PARTITIONS; partition++) {
      cluster.write(name, partition, "none", Logs.numbered(ROUND_RECORDS, System.currentTimeMillis()));
    }
    end += ROUND_RECORDS;
    eventually(Collections.nCopies(PARTITIONS, LongStream.range(0, end).boxed().toList()), () -> poll(members));
    eventually(Map.of(0, end, 1, end, 2, end, 3, end), () -> {
      poll(members);
      Stream.of(members).forEach(member -> member.consumer.commitSync());
      return committed();
    });
    Stream.of(members).forEach(member -> expect(0, member.lost));
  }

  private List<List<Long>> poll(Member... members) {
    for (Member member : members) {
      member.consumer.poll(Duration.ofMillis(20)).forEach(record -> seen.get(record.partition()).add(record.offset()));
    }
    return seen;
  }

  private void expectStable(GroupType protocol, int members) throws Exception {
    eventually(List.of(GroupState.STABLE, protocol, members, PARTITIONS), () -> {
      var group = describe();
      int assigned = group.members().stream().mapToInt(member -> member.assignment().topicPartitions().size()).sum();
      return List.of(group.groupState(), group.type(), group.members().size(), assigned);
    });
    expect(List.of(protocol), listed().stream().map(group -> group.type().orElseThrow()).toList());
  }

  private ConsumerGroupDescription describe() throws Exception {
    return admin.describeConsumerGroups(List.of(name)).all().get().get(name);
  }

  private List<GroupListing> listed() throws Exception {
    return admin.listGroups().all().get().stream().filter(group -> group.groupId().equals(name)).toList();
  }

  private Map<Integer, Long> committed() throws Exception {
    Map<Integer, Long> offsets = new TreeMap<>();
    admin.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get()
        .forEach((place, commit) -> offsets.put(place.partition(), commit.offset()));
    return offsets;
  }
}
