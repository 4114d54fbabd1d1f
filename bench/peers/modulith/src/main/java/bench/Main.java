package bench;

import java.io.PrintStream;
import java.util.Scanner;

/** Spring Modulith as an outbox contestant. It serves run after run, so that the JIT's work is kept. */
public final class Main {
    public static void main(String[] args) {
        // Spring logs to the standard output, which is kept for the answers.
        PrintStream answers = System.out;
        System.setOut(System.err);
        try (var input = new Scanner(System.in)) {
            Outbox outbox = null;
            while (input.hasNextLine()) {
                Job job = Job.parse(input.nextLine());
                switch (job.text("step")) {
                    case "open" -> outbox = new Outbox(job);
                    case "write" -> Writers.run(job, outbox);
                    case "relay" -> outbox.relay();
                    case "close" -> outbox.close();
                    default -> throw new IllegalArgumentException("no step " + job.text("step"));
                }
                answers.println("done");
            }
        } catch (Throwable error) {
            error.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }
}
