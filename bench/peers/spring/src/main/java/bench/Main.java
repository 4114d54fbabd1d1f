package bench;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;

/** Spring AMQP as a contestant. It takes job after job, so that the JIT's work is kept. */
public final class Main {
    public static void main(String[] args) {
        try (var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line; (line = input.readLine()) != null; ) {
                System.out.println(run(Job.parse(line)));
            }
            System.exit(0);
        } catch (Throwable error) {
            // Spring's threads would keep a failed process alive.
            error.printStackTrace();
            System.exit(1);
        }
    }

    private static String run(Job job) throws Exception {
        var meter = new Meter(job);
        switch (job.work()) {
            case "drain", "latency", "retry" -> Listening.run(job, meter);
            case "send" -> Sending.run(job, meter);
            case "request" -> Requesting.run(job, meter);
            default -> throw job.unsupported();
        }
        return meter.report();
    }
}
