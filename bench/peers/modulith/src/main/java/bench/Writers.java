package bench;

import bench.Application.Placed;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.IntStream;

/** The step that writes, with a thread for each writer. */
final class Writers {
    static void run(Job job, Outbox outbox) {
        IntStream.range(0, job.number("concurrency"))
                .mapToObj(first -> CompletableFuture.runAsync(() -> write(job, outbox, first), task -> new Thread(task).start()))
                .toList()
                .forEach(CompletableFuture::join);
    }

    private static void write(Job job, Outbox outbox, int first) {
        int count = job.number("count"), writers = job.number("concurrency"), batch = job.number("batch");
        long paceNs = job.number("wait_ms") * 1_000_000L, due = System.nanoTime();
        var events = new ArrayList<Placed>();
        for (int number = first; number < count; number += writers, due += paceNs) {
            while (System.nanoTime() < due) {
                LockSupport.parkNanos(due - System.nanoTime());
            }
            long stamp = paceNs > 0 ? ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now()) : number;
            events.add(new Placed(job.text("queue"), job.body(stamp)));
            if (events.size() == batch || number + writers >= count) {
                outbox.commit(events);
                events.clear();
            }
        }
    }
}
