package bench;

import java.nio.charset.StandardCharsets;
import org.springframework.amqp.AmqpException;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.modulith.events.EventExternalizationConfiguration;
import org.springframework.modulith.events.RoutingTarget;

/** Externalizes each event to its queue. */
@SpringBootApplication(proxyBeanMethods = false)
class Application {
    /** A routing target has to have a name, which the default exchange lacks. */
    static final String EXCHANGE = "amq.direct";

    public record Placed(String queue, String body) {}

    @Bean
    EventExternalizationConfiguration externalization() {
        return EventExternalizationConfiguration.externalizing()
                .selectByType(Placed.class)
                .mapping(Placed.class, event -> event.body().getBytes(StandardCharsets.US_ASCII))
                .route(Placed.class, event -> RoutingTarget.forTarget(EXCHANGE).andKey(event.queue()))
                .build();
    }

    /** The externalizer completes a publication once the send returns, so the send awaits its confirm. */
    @Bean
    RabbitTemplate rabbitTemplate(ConnectionFactory connections) {
        return new RabbitTemplate(connections) {
            @Override
            public void send(String exchange, String key, Message message, CorrelationData none) {
                var correlation = new CorrelationData();
                super.send(exchange, key, message, correlation);
                if (!correlation.getFuture().join().ack()) {
                    throw new AmqpException("a send was refused");
                }
            }
        };
    }
}
