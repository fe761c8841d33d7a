package outside;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/** Apache Kafka's own client: {@code outside.Workflows BOOTSTRAP [WORKFLOW...]}. */
public final class Workflows {
  /** Is given a new name for what it creates. */
  private interface Workflow {
    void run(String name) throws Exception;
  }

  private Workflows() {}

  private static Map<String, Workflow> all(Cluster cluster) {
    Map<String, Workflow> all = new LinkedHashMap<>();
    all.put("regex", name -> new Groups(cluster, name).regex());
    all.put("migration", name -> new Groups(cluster, name).migration());
    for (Assignor assignor : Assignor.values()) {
      all.put(assignor.name().toLowerCase(Locale.ROOT), name -> new Groups(cluster, name).handover(assignor));
    }
    all.put("static-classic", name -> new Groups(cluster, name).staticMembers(Assignor.EAGER));
    all.put("static-consumer", name -> new Groups(cluster, name).staticMembers(Assignor.UNIFORM));
    all.put("round-trip", name -> RoundTrip.run(cluster, name));
    all.put("records", name -> new Logs(cluster, name).records());
    all.put("append-time", name -> new Logs(cluster, name).appendTime());
    all.put("large-record", name -> new Logs(cluster, name).largeRecord());
    all.put("settings", name -> new Logs(cluster, name).settings());
    all.put("more-partitions", name -> new Logs(cluster, name).morePartitions());
    all.put("delete-records", name -> new Logs(cluster, name).deleteRecords());
    all.put("retention", name -> new Logs(cluster, name).retention());
    all.put("tombstones-expire", name -> new Logs(cluster, name).compaction("none", false));
    for (String codec : List.of("none", "gzip", "snappy", "lz4", "zstd")) {
      all.put("compaction-" + codec, name -> new Logs(cluster, name).compaction(codec, true));
    }
    return all;
  }

  /** Runs the named workflows, or all of them. */
  public static void main(String[] arguments) throws InterruptedException {
    Map<String, Workflow> all = all(new Cluster(arguments[0]));
    // Workflows mostly wait, so they overlap well.
    var pool = Executors.newFixedThreadPool(4);
    Map<String, Future<?>> outcomes = new LinkedHashMap<>();
    for (String chosen : arguments.length > 1 ? List.of(arguments).subList(1, arguments.length) : all.keySet()) {
      outcomes.put(chosen, pool.submit(() -> {
        all.get(chosen).run("java-" + chosen + "-" + ProcessHandle.current().pid());
        return null;
      }));
    }
    int failed = 0;
    for (var outcome : outcomes.entrySet()) {
      try {
        outcome.getValue().get();
      } catch (ExecutionException failure) {
        failed++;
        System.err.print("java " + outcome.getKey() + " failed: ");
        failure.getCause().printStackTrace();
      }
    }
    System.out.printf("java: %d passed, %d failed%n", outcomes.size() - failed, failed);
    System.exit(failed == 0 ? 0 : 1);
  }
}
