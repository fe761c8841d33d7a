package outside;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import org.HdrHistogram.Histogram;
import org.HdrHistogram.HistogramLogReader;
import org.HdrHistogram.HistogramLogWriter;

/** The Java HdrHistogram library: {@code outside.Histograms OURS.hlog OURS.hgrm THEIRS.hlog}. */
public final class Histograms {
  private static final double NANOS_PER_MS = 1e6;
  private static final String ROW = " *\\d.*";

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
    List<String> ours = Files.readAllLines(Path.of(arguments[1]));
    Checks.expect(frame(distribution.toString().lines().toList()), frame(ours));
    List<String> rows = ours.stream().filter(line -> line.matches(ROW)).toList();
    Checks.expect(true, rows.size() > 20);
    rows.forEach(row -> checkRow(sum, row));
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

  /** A percentile that falls exactly between two samples may name either: the libraries round differently. */
  private static void checkRow(Histogram sum, String row) {
    String[] cells = row.trim().split(" +");
    double rank = Double.parseDouble(cells[1]) * sum.getTotalCount();
    List<String> allowed = new ArrayList<>();
    for (var step : sum.recordedValues()) {
      long count = step.getTotalCountToThisValue();
      if (count >= rank - 1e-6 && count - step.getCountAddedInThisIterationStep() <= rank + 1e-6) {
        allowed.add(String.format(Locale.ROOT, "%.3f %d", step.getValueIteratedTo() / NANOS_PER_MS, count));
      }
    }
    if (!allowed.contains(cells[0] + " " + cells[2])) {
      throw new AssertionError(row + " is none of " + allowed);
    }
  }

  /** The heading and totals. How many buckets a histogram has grown to says nothing of its values. */
  private static List<String> frame(List<String> lines) {
    return lines.stream().filter(line -> !line.matches(ROW) && !line.startsWith("#[Buckets")).toList();
  }
}
