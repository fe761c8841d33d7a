package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;

import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** Kafka's TransactionalMessageCopier, which aborts a third of its transactions. */
final class Copier {
  private static final int RECORDS = 30_000;

  private Copier() {}

  static void run(Transactions test) throws Exception {
    test.cluster.create("copier-in", 1, Map.of());
    test.cluster.create("copier-out", 1, Map.of());
    long now = System.currentTimeMillis();
    var input = IntStream.rangeClosed(1, RECORDS).mapToObj(number -> new Entry("key", "" + number, now));
    test.cluster.write("copier-in", 0, "none", input.toList());

    // Transactions this small make the input outlast the faults. A second copier then takes over, in large ones.
    Process slow = start(test, 2);
    var faults = new Faults(test, "copier");
    faults.run();
    expect(true, slow.isAlive());
    slow.destroyForcibly().waitFor();
    // A copier reads its offset before it fences, so it would wait for the open transaction to time out.
    test.cluster.admin.fenceProducers(List.of("copier")).all().get();
    Process quick = start(test, 2000);
    eventually(0, quick::exitValue);

    eventually((long) RECORDS, faults::committed);
    expect(Map.of("key", RECORDS), test.counts("copier-out"));
    expect(true, test.read("copier-out", "read_uncommitted").size() > RECORDS);
  }

  private static Process start(Transactions test, int transactionSize) throws IOException {
    return test.java("copier", "org.apache.kafka.tools.TransactionalMessageCopier", "--enable-random-aborts",
        "--broker-list", test.cluster.bootstrap, "--transactional-id", "copier", "--consumer-group", "copier",
        "--input-topic", "copier-in", "--input-partition", "0", "--output-topic", "copier-out",
        "--transaction-size", "" + transactionSize);
  }
}
