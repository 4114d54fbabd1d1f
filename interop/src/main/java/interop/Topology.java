package interop;

import java.util.Map;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.ExchangeBuilder;
import org.springframework.amqp.core.HeadersExchange;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.core.TopicExchange;
import org.springframework.amqp.rabbit.core.RabbitAdmin;

/** Queues, exchanges and bindings, as Spring's builders write them. */
final class Topology {
    static Void declare(RabbitAdmin admin, String name) {
        var queue = QueueBuilder.durable(name);
        switch (name) {
            case "plain" -> admin.declareQueue(new Queue(name));
            case "classic" -> admin.declareQueue(queue.classic().build());
            case "quorum" -> admin.declareQueue(queue.quorum().build());
            case "priorities" -> admin.declareQueue(queue.maxPriority(9).build());
            case "other-arguments" -> admin.declareQueue(queue.maxPriority(5).lazy().build());
            case "limited-classic" -> admin.declareQueue(limited(queue).build());
            case "limited-quorum" -> admin.declareQueue(limited(queue).quorum().deliveryLimit(30).build());
            case "direct" -> admin.declareExchange(ExchangeBuilder.directExchange(name).build());
            case "fanout" -> admin.declareExchange(ExchangeBuilder.fanoutExchange(name).autoDelete().build());
            case "topic" -> admin.declareExchange(
                    ExchangeBuilder.topicExchange(name).internal().alternate("direct").build());
            case "headers" -> admin.declareExchange(ExchangeBuilder.headersExchange(name).build());
            case "bindings" -> {
                var target = BindingBuilder.bind(new Queue("plain"));
                admin.declareBinding(target.to(new TopicExchange("amq.topic")).with("orders.*"));
                admin.declareBinding(target.to(new HeadersExchange("amq.headers"))
                        .whereAll(Map.of("format", "pdf", "kind", "report"))
                        .match());
            }
            default -> throw new IllegalArgumentException("nothing is named " + name);
        }
        return null;
    }

    private static QueueBuilder limited(QueueBuilder queue) {
        return queue.ttl(60_000)
                .expires(600_000)
                .maxLength(1000)
                .maxLengthBytes(1 << 20)
                .overflow(QueueBuilder.Overflow.rejectPublish)
                .deadLetterExchange("dead")
                .deadLetterRoutingKey("letters")
                .singleActiveConsumer();
    }
}
