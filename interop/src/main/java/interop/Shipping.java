package interop;

import org.springframework.amqp.core.Declarables;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.annotation.EnableRabbit;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.config.RetryInterceptorBuilder;
import org.springframework.amqp.rabbit.config.SimpleRabbitListenerContainerFactory;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.retry.RepublishMessageRecoverer;
import org.springframework.amqp.support.converter.JacksonJsonMessageConverter;
import org.springframework.context.annotation.Bean;

/** The listener on the migration page. */
@EnableRabbit
class Shipping {
    public record Receipt(int id) {}

    @Bean
    Declarables queues() {
        return new Declarables(QueueBuilder.durable("orders").quorum().build(), new Queue("orders.dlq"));
    }

    @Bean
    SimpleRabbitListenerContainerFactory rabbitListenerContainerFactory(ConnectionFactory connections) {
        var recoverer = new RepublishMessageRecoverer(new RabbitTemplate(connections), "", "orders.dlq");
        var factory = new SimpleRabbitListenerContainerFactory();
        factory.setConnectionFactory(connections);
        factory.setMessageConverter(new JacksonJsonMessageConverter());
        factory.setAdviceChain(RetryInterceptorBuilder.stateless().maxRetries(0).recoverer(recoverer).build());
        return factory;
    }

    @RabbitListener(queues = "orders", concurrency = "2-8")
    Receipt ship(Order order) {
        if (order.item().isEmpty()) {
            throw new IllegalArgumentException("the order is empty");
        }
        return new Receipt(order.id());
    }
}
