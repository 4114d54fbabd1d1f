package bench;

import java.time.Duration;
import java.time.Instant;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledFuture;
import org.springframework.amqp.core.BatchMessageListener;
import org.springframework.amqp.rabbit.config.RetryInterceptorBuilder;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.listener.AbstractMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.DirectMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.scheduling.TaskScheduler;
import org.springframework.scheduling.concurrent.ConcurrentTaskScheduler;

/** The listener containers, at their defaults and tuned to ack in groups. */
final class Listening {
    /** Divides the prefetch and every count, so that no last group waits for a timeout. */
    private static final int GROUP = 50;

    /**
     * The direct container's monitor flushes acks without the consumer's lock, and so now and then
     * acks a tag twice, which closes the channel. This puts the monitor off until after the run.
     */
    private static final TaskScheduler LATE_MONITOR =
            new ConcurrentTaskScheduler(Executors.newSingleThreadScheduledExecutor()) {
                @Override
                public ScheduledFuture<?> scheduleAtFixedRate(Runnable task, Duration period) {
                    return scheduleAtFixedRate(task, Instant.now().plusSeconds(3600), period);
                }
            };

    static void run(Job job, Meter meter) {
        var factory = job.connectionFactory();
        var container = container(job, meter, factory);
        if (job.work().equals("retry")) {
            long waitMs = Math.max(1, job.waitMs());
            container.setAdviceChain(
                    RetryInterceptorBuilder.stateless().maxRetries(1).backOffOptions(waitMs, 1, waitMs).build());
        }
        container.setQueueNames(job.queue());
        container.afterPropertiesSet();
        container.start();
        meter.awaitFinished();
        container.destroy();
        factory.destroy();
    }

    private static AbstractMessageListenerContainer container(Job job, Meter meter, ConnectionFactory factory) {
        switch (job.variant()) {
            case "default" -> {
                var container = simple(factory);
                container.setMessageListener(message -> meter.handle(message.getBody()));
                return container;
            }
            case "batch" -> {
                var container = simple(factory);
                container.setPrefetchCount(job.prefetch());
                container.setBatchSize(GROUP);
                container.setConsumerBatchEnabled(true);
                container.setMessageListener((BatchMessageListener) batch ->
                        batch.forEach(message -> meter.handle(message.getBody())));
                return container;
            }
            case "direct", "direct-1000" -> {
                int widening = job.variant().equals("direct") ? 1 : 4;
                var container = new DirectMessageListenerContainer(factory);
                container.setPrefetchCount(job.prefetch() * widening);
                container.setMessagesPerAck(widening == 1 ? GROUP : job.prefetch());
                container.setTaskScheduler(LATE_MONITOR);
                container.setMessageListener(message -> meter.handle(message.getBody()));
                return container;
            }
            default -> throw job.unsupported();
        }
    }

    static SimpleMessageListenerContainer simple(ConnectionFactory factory) {
        var container = new SimpleMessageListenerContainer(factory);
        // A stop waits for the idle poll to end, by default for a second. Messages never wait for it.
        container.setReceiveTimeout(100);
        return container;
    }
}
