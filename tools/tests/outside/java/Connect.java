package outside;

import static outside.Checks.eventually;
import static outside.Checks.expect;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.connect.source.SourceConnector;

/** Two distributed workers share a source connector, which goes on exactly where it was after both restart. */
final class Connect {
  private static final Set<String> KEYS = Set.of("task0", "task1");

  private final Transactions test;
  private final List<String> addresses;
  private final HttpClient http = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
  private final ObjectMapper json = new ObjectMapper();

  Connect(Transactions test) {
    this.test = test;
    addresses = List.of("127.0.0.1:" + (test.port + 3), "127.0.0.1:" + (test.port + 4));
  }

  void run() throws Exception {
    test.cluster.create(Counter.TOPIC, 1, Map.of());
    // Naming the connector spares each worker a scan of every jar.
    Path services = Files.createDirectories(test.directory.resolve("META-INF/services"));
    Files.writeString(services.resolve(SourceConnector.class.getName()), Counter.class.getName());

    List<Process> workers = start();
    String connector = json.writeValueAsString(Map.of("connector.class", Counter.class.getName(), "tasks.max", "2"));
    eventually("counter", () -> call("PUT", "config", connector).path("name").asText());
    awaitWork();
    stop(workers);

    workers = start();
    awaitWork();
    expect(KEYS, test.counts(Counter.TOPIC).keySet());
    // Without exactly-once support the tasks would have no transactional ids.
    var tasks = test.cluster.admin.describeTransactions(List.of("connect-counter-0", "connect-counter-1"));
    expect(2, tasks.all().get().size());
    stop(workers);
  }

  /** Waits until each worker runs a task, and each task has committed a record made since the call. */
  private void awaitWork() throws Exception {
    long began = System.currentTimeMillis();
    eventually(addresses.stream().map(address -> address + " RUNNING").toList(), () -> {
      List<String> tasks = new ArrayList<>();
      for (JsonNode task : call("GET", "status", "").path("tasks")) {
        tasks.add(task.path("worker_id").asText() + " " + task.path("state").asText());
      }
      return tasks.stream().sorted().toList();
    });
    eventually(KEYS, () -> {
      var fresh = test.read(Counter.TOPIC, "read_committed").stream().filter(entry -> entry.timestamp() > began);
      return Set.copyOf(fresh.map(Entry::key).toList());
    });
  }

  private List<Process> start() throws Exception {
    List<Process> workers = new ArrayList<>();
    for (String address : addresses) {
      String name = "worker" + workers.size();
      Path settings = Files.writeString(test.directory.resolve(name + ".properties"), """
          bootstrap.servers=%s
          listeners=http://%s
          group.id=connect
          exactly.once.source.support=enabled
          key.converter=org.apache.kafka.connect.storage.StringConverter
          value.converter=org.apache.kafka.connect.storage.StringConverter
          config.storage.topic=connect-configs
          offset.storage.topic=connect-offsets
          status.storage.topic=connect-status
          offset.storage.partitions=2
          status.storage.partitions=2
          plugin.discovery=service_load
          scheduled.rebalance.max.delay.ms=0
          heartbeat.interval.ms=200
          """.formatted(test.cluster.bootstrap, address));
      workers.add(test.java(name, "org.apache.kafka.connect.cli.ConnectDistributed", settings.toString()));
    }
    return workers;
  }

  /** Not a kill: a transaction left open on the offsets would hold up the next start until it timed out. */
  private static void stop(List<Process> workers) throws Exception {
    workers.forEach(Process::destroy);
    eventually(false, () -> workers.stream().anyMatch(Process::isAlive));
  }

  private JsonNode call(String method, String resource, String body) throws Exception {
    var request = HttpRequest.newBuilder(URI.create("http://" + addresses.get(0) + "/connectors/counter/" + resource))
        .method(method, HttpRequest.BodyPublishers.ofString(body))
        .header("Content-Type", "application/json")
        .timeout(Checks.DEADLINE);
    var response = http.send(request.build(), HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() >= 300) {
      throw new AssertionError(response.body());
    }
    return json.readTree(response.body());
  }
}
