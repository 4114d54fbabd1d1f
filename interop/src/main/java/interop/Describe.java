package interop;

import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.IntStream;
import org.springframework.amqp.core.MessageProperties;

/** What Spring made of a message, as JSON that keeps the Java types. */
final class Describe {
    /** A string or null stands for itself, and anything else is a pair of a class name and a value. */
    static Object value(Object value) {
        if (value == null || value instanceof String) {
            return value;
        }
        if (value instanceof List<?> items) {
            return List.of("List", items.stream().map(Describe::value).toList());
        }
        if (value instanceof Map<?, ?> map) {
            return List.of("Map", entries(map));
        }
        Object shown = value;
        if (value instanceof byte[] bytes) {
            shown = IntStream.range(0, bytes.length).map(index -> bytes[index] & 0xff).toArray();
        } else if (value instanceof Date date) {
            shown = date.getTime();
        } else if (!(value instanceof Record)) {
            shown = value.toString();
        }
        return List.of(value.getClass().getSimpleName(), shown);
    }

    static Map<String, Object> entries(Map<?, ?> map) {
        Map<String, Object> described = new TreeMap<>();
        map.forEach((name, value) -> described.put(name.toString(), value(value)));
        return described;
    }

    static Map<String, Object> properties(MessageProperties properties) {
        Map<String, Object> described = new TreeMap<>();
        described.put("appId", properties.getAppId());
        described.put("contentEncoding", properties.getContentEncoding());
        described.put("contentType", properties.getContentType());
        described.put("correlationId", properties.getCorrelationId());
        described.put("deliveryMode", properties.getReceivedDeliveryMode());
        described.put("expiration", properties.getExpiration());
        described.put("messageId", properties.getMessageId());
        described.put("priority", properties.getPriority());
        described.put("replyTo", properties.getReplyTo());
        described.put("retryCount", properties.getRetryCount());
        described.put("timestamp", value(properties.getTimestamp()));
        described.put("type", properties.getType());
        described.put("userId", properties.getReceivedUserId());
        return described;
    }
}
