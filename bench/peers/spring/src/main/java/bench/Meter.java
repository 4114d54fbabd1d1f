package bench;

import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.Queue;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicLong;

/** The counterpart of {@code contest::Meter}: times the section from the first message to the last. */
final class Meter {
    private static final int STAMP_DIGITS = 16;
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    private record Clocks(long wallNs, long cpuNs) {
        static Clocks now() {
            return new Clocks(System.nanoTime(), SYSTEM.getProcessCpuTime());
        }
    }

    private final long count;
    private final boolean notesLatency;
    private final boolean failsSome;
    private final AtomicLong handled = new AtomicLong();
    private final Queue<Long> latenciesUs = new ConcurrentLinkedQueue<>();
    private final Set<Long> failedOnce = ConcurrentHashMap.newKeySet();
    private final CompletableFuture<Clocks> last = new CompletableFuture<>();
    private volatile Clocks first;

    Meter(Job job) {
        count = job.count();
        notesLatency = job.work().equals("latency");
        failsSome = job.work().equals("retry");
    }

    /** Counts one confirm or one reply. */
    void tick() {
        long sofar = handled.incrementAndGet();
        if (sofar == 1) {
            first = Clocks.now();
        }
        if (sofar == count) {
            last.complete(Clocks.now());
        }
    }

    /** The listener. */
    void handle(byte[] body) {
        if (notesLatency) {
            Instant now = Instant.now();
            long nowUs = now.getEpochSecond() * 1_000_000 + now.getNano() / 1_000;
            latenciesUs.add(Math.max(0, nowUs - stamp(body)));
        }
        if (failsSome && stamp(body) % 100 == 50 && failedOnce.add(stamp(body))) {
            throw new IllegalStateException("planned failure");
        }
        tick();
    }

    void fail(Throwable error) {
        last.completeExceptionally(error);
    }

    void awaitFinished() {
        last.join();
    }

    /** A {@code contest::Report}. */
    String report() {
        Clocks end = last.join();
        return "{\"handled\":%s,\"wall_ns\":%s,\"cpu_ns\":%s,\"latencies_us\":%s}"
                .formatted(handled, end.wallNs - first.wallNs, end.cpuNs - first.cpuNs, latenciesUs);
    }

    private static long stamp(byte[] body) {
        return Long.parseLong(new String(body, 0, STAMP_DIGITS, StandardCharsets.US_ASCII));
    }
}
