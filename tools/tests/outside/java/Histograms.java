package outside;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.HdrHistogram.Histogram;
import org.HdrHistogram.HistogramLogReader;
import org.HdrHistogram.HistogramLogWriter;

/** The Java HdrHistogram library: {@code outside.Histograms OURS.hlog OURS.hgrm THEIRS.hlog}. */
public final class Histograms {
  private static final double NANOS_PER_MS = 1e6;

  private Histograms() {}

  /** Prints the first log's count once its distribution is found to be the second file, and writes the third. */
  public static void main(String[] arguments) throws IOException {
    Histogram sum = new Histogram(1000, 2000, 3);
    sum.setAutoResize(true);
    try (HistogramLogReader reader = new HistogramLogReader(arguments[0])) {
      for (var interval = reader.nextIntervalHistogram(); interval != null; interval = reader.nextIntervalHistogram()) {
        sum.add((Histogram) interval);
      }
    }
    ByteArrayOutputStream distribution = new ByteArrayOutputStream();
    sum.outputPercentileDistribution(new PrintStream(distribution), NANOS_PER_MS);
    Checks.expect(withoutLayout(distribution.toString().lines().toList()), withoutLayout(Files.readAllLines(Path.of(arguments[1]))));
    System.out.println(sum.getTotalCount());

    HistogramLogWriter writer = new HistogramLogWriter(arguments[2]);
    writer.outputLogFormatVersion();
    writer.outputStartTime(0);
    writer.outputLegend();
    Histogram sevenMillis = new Histogram(3);
    sevenMillis.recordValueWithCount(7_000_000, 100);
    sevenMillis.setTag("reads");
    writer.outputIntervalHistogram(1_700_000_000.0, 1_700_000_002.0, sevenMillis);
    writer.close();
  }

  /** How many buckets a histogram has grown to says nothing of its values. */
  private static List<String> withoutLayout(List<String> lines) {
    return lines.stream().filter(line -> !line.startsWith("#[Buckets")).toList();
  }
}
