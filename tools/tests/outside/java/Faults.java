package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;

import org.apache.kafka.clients.admin.ListTopicsOptions;
import org.apache.kafka.clients.admin.TransactionListing;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;

/** Kills brokers under a program that commits in transactions. Its group and its transactional id begin with name. */
record Faults(Transactions test, String name) {
  private static final int COMMITS = 5;

  /** Checks the protocol first, since a fault can raise the epoch under either. */
  void run() throws Exception {
    awaitCommits();
    int before = epoch();
    awaitCommits();
    int rise = epoch() - before;
    // The first of those commits may have been decided before the first look.
    if (test.version == 2 ? rise < COMMITS - 1 : rise != 0) {
      throw new AssertionError("under version %d, %d commits raised the epoch by %d".formatted(test.version, COMMITS, rise));
    }

    // Commits before and after each step show that it fell in the midst of the work.
    for (int node = 1; node <= 3; node++) {
      shell("node_kill", node);
      awaitCommits();
      shell("node_start", node);
      eventually(true, this::allInSync);
      awaitCommits();
    }
  }

  /** How many records the group has consumed. */
  long committed() throws Exception {
    var offsets = test.cluster.admin.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get();
    return offsets.values().stream().mapToLong(OffsetAndMetadata::offset).sum();
  }

  private void awaitCommits() throws Exception {
    long[] seen = {0};
    // The first round only finds where the group is.
    for (int round = 0; round <= COMMITS; round++) {
      eventually("a commit", () -> {
        long before = seen[0];
        seen[0] = Math.max(before, committed());
        return seen[0] > before ? "a commit" : "none past " + before;
      });
    }
  }

  private int epoch() throws Exception {
    var admin = test.cluster.admin;
    var listed = admin.listTransactions().all().get().stream().map(TransactionListing::transactionalId);
    var ids = listed.filter(id -> id.startsWith(name)).toList();
    expect(1, ids.size());
    return admin.describeTransactions(ids).description(ids.get(0)).get().producerEpoch();
  }

  private boolean allInSync() throws Exception {
    var admin = test.cluster.admin;
    var names = admin.listTopics(new ListTopicsOptions().listInternal(true)).names().get();
    var topics = admin.describeTopics(names).allTopicNames().get().values();
    return topics.stream().flatMap(topic -> topic.partitions().stream()).allMatch(place -> place.isr().size() == 3);
  }

  /** Calls a function of cluster.sh. */
  private void shell(String function, int node) throws Exception {
    String home = test.directory.resolve("cluster/" + node).toString();
    expect(0, new ProcessBuilder("bash", "-c", function + " \"$0\"", home).inheritIO().start().waitFor());
  }
}
