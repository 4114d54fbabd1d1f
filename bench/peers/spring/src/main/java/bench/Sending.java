package bench;

import java.util.concurrent.Semaphore;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory.ConfirmType;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitTemplate;

/** {@code RabbitTemplate} with correlated confirms. */
final class Sending {
    static void run(Job job, Meter meter) {
        var factory = job.connectionFactory();
        factory.setPublisherConfirmType(ConfirmType.CORRELATED);
        // A plain send keeps a channel until its confirm, and opening one for each would be slow.
        factory.setChannelCacheSize(2 * job.concurrency());
        var window = new Semaphore(job.concurrency());
        var template = new RabbitTemplate(factory);
        template.setConfirmCallback((correlation, ack, cause) -> {
            if (ack) {
                meter.tick();
            } else {
                meter.fail(new IllegalStateException("a send was refused: " + cause));
            }
            window.release();
        });
        Runnable sendAll = () -> {
            for (long sent = 0; sent < job.count(); sent++) {
                window.acquireUninterruptibly();
                template.send("", job.queue(), job.message(), new CorrelationData(Long.toString(sent)));
            }
            meter.awaitFinished();
        };
        switch (job.variant()) {
            case "default" -> sendAll.run();
            case "one-channel" -> template.invoke(scope -> {
                sendAll.run();
                return null;
            });
            default -> throw job.unsupported();
        }
        factory.destroy();
    }
}
