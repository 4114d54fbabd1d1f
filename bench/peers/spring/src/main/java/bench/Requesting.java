package bench;

import java.util.Objects;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicLong;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.adapter.MessageListenerAdapter;

/** {@code sendAndReceive} over direct reply-to, a thread for each caller, and the echo that answers. */
final class Requesting {
    /** {@link MessageListenerAdapter} finds the method by its name. */
    public static final class Echo {
        public byte[] handleMessage(byte[] body) {
            return body;
        }
    }

    static void run(Job job, Meter meter) throws InterruptedException {
        if (!job.variant().equals("default")) {
            throw job.unsupported();
        }
        var serving = job.connectionFactory();
        var server = Listening.simple(serving);
        server.setQueueNames(job.queue());
        server.setMessageListener(new MessageListenerAdapter(new Echo()));
        server.afterPropertiesSet();
        server.start();

        var calling = job.connectionFactory();
        var template = new RabbitTemplate(calling);
        var left = new AtomicLong(job.count());
        var callers = Executors.newFixedThreadPool(job.concurrency());
        for (int caller = 0; caller < job.concurrency(); caller++) {
            callers.execute(() -> call(template, left, job, meter));
        }
        meter.awaitFinished();

        callers.shutdown();
        template.destroy();
        server.destroy();
        calling.destroy();
        serving.destroy();
    }

    private static void call(RabbitTemplate template, AtomicLong left, Job job, Meter meter) {
        try {
            while (left.getAndDecrement() > 0) {
                Objects.requireNonNull(template.sendAndReceive("", job.queue(), job.message()), "no reply");
                meter.tick();
            }
        } catch (RuntimeException error) {
            meter.fail(error);
        }
    }
}
