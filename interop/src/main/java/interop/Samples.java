package interop;

import java.math.BigDecimal;
import java.util.Arrays;
import java.util.Date;
import java.util.Map;
import org.springframework.amqp.core.MessageDeliveryMode;
import org.springframework.amqp.core.MessageProperties;

/** Every standard property, and a header of every type that the Java client writes. */
final class Samples {
    static void setEverything(MessageProperties properties) {
        var time = new Date(1_700_000_000_000L);
        properties.setAppId("billing");
        properties.setClusterId("east");
        properties.setCorrelationId("correlation-1");
        properties.setDeliveryMode(MessageDeliveryMode.NON_PERSISTENT);
        properties.setExpiration("600000");
        properties.setMessageId("message-1");
        properties.setPriority(7);
        properties.setReplyTo("answers/eu");
        properties.setTimestamp(time);
        properties.setType("greeting");
        properties.setUserId("guest");

        properties.setHeader("string", "grüße");
        properties.setHeader("long string", "x".repeat(2000));
        properties.setHeader("boolean", true);
        properties.setHeader("byte", Byte.MIN_VALUE);
        properties.setHeader("short", Short.MIN_VALUE);
        properties.setHeader("int", Integer.MIN_VALUE);
        properties.setHeader("long", Long.MIN_VALUE);
        properties.setHeader("float", 1.5f);
        properties.setHeader("double", -2.25);
        properties.setHeader("decimal", new BigDecimal("-12.34"));
        properties.setHeader("date", time);
        properties.setHeader("bytes", new byte[] {0, -1});
        properties.setHeader("null", null);
        properties.setHeader("list", Arrays.asList(1, "two", null));
        properties.setHeader("array", new Object[] {true});
        properties.setHeader("map", Map.of("inner", Map.of("depth", 2L)));
    }
}
