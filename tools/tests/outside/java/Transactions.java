package outside;

import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/** The parts of transactions.sh, and what they share: {@code outside.Transactions DIRECTORY PORT VERSION PART...}. */
public final class Transactions {
  final Path directory;
  final int port;
  final int version;
  final Cluster cluster;

  private Transactions(Path directory, int port, int version) {
    this.directory = directory;
    this.port = port;
    this.version = version;
    // Any one of them may be down when a client starts.
    cluster = new Cluster("127.0.0.1:%d,127.0.0.1:%d,127.0.0.1:%d".formatted(port, port + 1, port + 2));
  }

  /** Starts another JVM, which finds classes and services in the directory too. */
  Process java(String log, String... arguments) throws IOException {
    var command = new ArrayList<>(List.of("java", "-Dlog4j2.level=WARN"));
    command.addAll(List.of(System.getenv("JAVA_FLAGS").split(" ")));
    command.addAll(List.of("-cp", System.getProperty("java.class.path") + ":" + directory));
    command.addAll(List.of(arguments));
    var output = Redirect.appendTo(directory.resolve(log + ".log").toFile());
    return new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(output).start();
  }

  List<Entry> read(String topic, String isolation) throws Exception {
    return List.copyOf(cluster.read(topic, Map.of("isolation.level", isolation)).values());
  }

  /** Each key's committed values must be 1, 2, 3 and so on. Gives the last of each. */
  Map<String, Integer> counts(String topic) throws Exception {
    Map<String, Integer> counts = new TreeMap<>();
    for (Entry entry : read(topic, "read_committed")) {
      Checks.expect(entry.key() + "=" + counts.merge(entry.key(), 1, Integer::sum), entry.key() + "=" + entry.value());
    }
    return counts;
  }

  /** Reports on standard error, since the clients log to standard output. */
  public static void main(String[] arguments) {
    Runtime.getRuntime().addShutdownHook(
        new Thread(() -> ProcessHandle.current().children().forEach(ProcessHandle::destroyForcibly)));
    var test = new Transactions(Path.of(arguments[0]), Integer.parseInt(arguments[1]), Integer.parseInt(arguments[2]));
    try {
      for (String part : List.of(arguments).subList(3, arguments.length)) {
        Instant began = Instant.now();
        switch (part) {
          case "copier" -> Copier.run(test);
          case "streams" -> Streams.run(test);
          case "connect" -> new Connect(test).run();
          default -> throw new IllegalArgumentException(part + " is not copier, streams or connect");
        }
        long seconds = Duration.between(began, Instant.now()).toSeconds();
        System.err.printf("transactions: %s passed under version %d in %d s%n", part, test.version, seconds);
      }
    } catch (AssertionError | Exception failure) {
      failure.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }
}
