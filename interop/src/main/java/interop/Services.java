package interop;

import java.util.Locale;
import java.util.Map;
import org.springframework.amqp.rabbit.annotation.EnableRabbit;
import org.springframework.amqp.rabbit.annotation.RabbitHandler;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.config.RetryInterceptorBuilder;
import org.springframework.amqp.rabbit.config.SimpleRabbitListenerContainerFactory;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.retry.RepublishMessageRecoverer;
import org.springframework.amqp.support.converter.DefaultJacksonJavaTypeMapper;
import org.springframework.amqp.support.converter.JacksonJsonMessageConverter;
import org.springframework.amqp.support.postprocessor.GUnzipPostProcessor;
import org.springframework.amqp.support.postprocessor.GZipPostProcessor;
import org.springframework.context.annotation.Bean;

/** Annotated listeners on the queue {@code spring}. A session runs one of them. */
@EnableRabbit
class Services {
    private final ConnectionFactory connections;

    Services(ConnectionFactory connections) {
        this.connections = connections;
    }

    @Bean
    SimpleRabbitListenerContainerFactory rabbitListenerContainerFactory() {
        var factory = new SimpleRabbitListenerContainerFactory();
        factory.setConnectionFactory(connections);
        return factory;
    }

    @Bean
    SimpleRabbitListenerContainerFactory json() {
        var types = new DefaultJacksonJavaTypeMapper();
        types.setTrustedPackages(Order.class.getPackageName());
        types.setIdClassMapping(Map.of("refund", Refund.class));
        var converter = new JacksonJsonMessageConverter();
        converter.setJavaTypeMapper(types);
        var factory = rabbitListenerContainerFactory();
        factory.setMessageConverter(converter);
        return factory;
    }

    @Bean
    SimpleRabbitListenerContainerFactory compressing() {
        var factory = rabbitListenerContainerFactory();
        factory.setAfterReceivePostProcessors(new GUnzipPostProcessor());
        factory.setBeforeSendReplyPostProcessors(new GZipPostProcessor());
        return factory;
    }

    @Bean
    SimpleRabbitListenerContainerFactory republishing() {
        var recoverer = new RepublishMessageRecoverer(new RabbitTemplate(connections), "", "spring.errors");
        var factory = rabbitListenerContainerFactory();
        factory.setAdviceChain(RetryInterceptorBuilder.stateless().maxRetries(0).recoverer(recoverer).build());
        return factory;
    }

    static class Shouting {
        @RabbitListener(queues = "spring")
        String shout(String text) {
            return text.toUpperCase(Locale.ROOT);
        }
    }

    static class Compressing {
        @RabbitListener(queues = "spring", containerFactory = "compressing")
        String twice(String text) {
            return text + text;
        }
    }

    static class Typed {
        @RabbitListener(queues = "spring", containerFactory = "json")
        Order next(Order order) {
            return new Order(order.id() + 1, order.item());
        }
    }

    @RabbitListener(queues = "spring", containerFactory = "json")
    static class Dispatching {
        @RabbitHandler
        String order(Order order) {
            return "order " + order.id();
        }

        @RabbitHandler
        String refund(Refund refund) {
            return "refund " + refund.id();
        }

        @RabbitHandler(isDefault = true)
        String other(Object payload) {
            return "other";
        }
    }

    static class Republishing {
        @RabbitListener(queues = "spring", containerFactory = "republishing")
        void fail(String text) {
            throw new IllegalStateException("out of stock");
        }
    }

    static class Failing {
        private int calls;

        @RabbitListener(queues = "spring")
        String failManyTimes(String text) {
            if (++calls < 10) {
                throw new IllegalStateException("not yet");
            }
            return text + " at call " + calls;
        }
    }
}
