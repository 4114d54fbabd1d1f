package interop;

import java.beans.Introspector;
import java.lang.reflect.Method;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Stream;
import org.springframework.amqp.core.MessageProperties;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.DirectMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.beans.DirectFieldAccessor;

/** What the running library can be told, and what it does untold. */
final class Settings {
    static List<String> ofContainers() {
        return Stream.of(SimpleMessageListenerContainer.class, DirectMessageListenerContainer.class)
                .flatMap(type -> Arrays.stream(type.getMethods()))
                .map(Method::getName)
                .filter(name -> name.startsWith("set") && !name.startsWith("setup"))
                .map(name -> Introspector.decapitalize(name.substring("set".length())))
                .distinct()
                .sorted()
                .toList();
    }

    static Map<String, Object> defaults(CachingConnectionFactory connections) {
        Map<String, Object> values = new TreeMap<>();
        read(values, new SimpleMessageListenerContainer(connections),
                "acknowledgeMode", "concurrentConsumers", "prefetchCount", "defaultRequeueRejected",
                "shutdownTimeout", "forceStop", "recoveryBackOff.interval", "missingQueuesFatal",
                "mismatchedQueuesFatal", "possibleAuthenticationFailureFatal", "idleEventInterval", "batchSize",
                "receiveTimeout", "afterReceivePostProcessors", "errorHandler.discardFatalsWithXDeath");
        read(values, new RabbitTemplate(connections), "replyTimeout", "usePublisherConnection");
        read(values, connections, "confirmType", "publisherReturns", "rabbitConnectionFactory.requestedHeartbeat");
        read(values, new MessageProperties(), "deliveryMode", "priority", "messageId", "timestamp");
        return values;
    }

    private static void read(Map<String, Object> values, Object bean, String... fields) {
        for (String field : fields) {
            values.put(field, new DirectFieldAccessor(bean).getPropertyValue(field));
        }
    }
}
