package outside;

import java.time.Duration;
import java.time.Instant;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;

/** Assertions. */
final class Checks {
  static final Duration DEADLINE = Duration.ofSeconds(60);

  private Checks() {}

  static void expect(Object expected, Object found) {
    if (!Objects.equals(expected, found)) {
      throw new AssertionError("expected %.2000s, found %.2000s".formatted(expected, found));
    }
  }

  /** Looks until the answer is right. Errors are retried too: brokers learn of a change one by one. */
  static void eventually(Object expected, Callable<Object> look) throws Exception {
    Instant deadline = Instant.now().plus(DEADLINE);
    while (true) {
      try {
        expect(expected, look.call());
        return;
      } catch (AssertionError | Exception wrong) {
        if (Instant.now().isAfter(deadline)) {
          throw wrong;
        }
      }
      Thread.sleep(50);
    }
  }

  static void expectRefusal(Class<? extends Exception> expected, Future<?> outcome) throws InterruptedException {
    try {
      outcome.get();
    } catch (ExecutionException refusal) {
      expect(expected, refusal.getCause().getClass());
      return;
    }
    expect(expected, "success");
  }
}
