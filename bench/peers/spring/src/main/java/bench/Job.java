package bench;

import java.net.URI;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.core.MessageProperties;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;

/** The fields of {@code contest::Job} that this contestant uses. */
record Job(String url, String work, String variant, long count, String queue, int bodySize,
        int prefetch, int concurrency, long waitMs) {

    static Job parse(String line) {
        var fields = new HashMap<String, String>();
        for (String pair : line.split("&")) {
            String[] parts = pair.split("=", 2);
            fields.put(parts[0], URLDecoder.decode(parts[1], StandardCharsets.UTF_8));
        }
        if (!fields.get("queues").equals("1") || !fields.get("json").equals("false")) {
            throw new IllegalArgumentException("only one queue and plain bodies are written");
        }
        return new Job(fields.get("url"), fields.get("work"), fields.get("variant"),
                Long.parseLong(fields.get("count")), fields.get("queue"),
                Integer.parseInt(fields.get("body_size")), Integer.parseInt(fields.get("prefetch")),
                Integer.parseInt(fields.get("concurrency")), Long.parseLong(fields.get("wait_ms")));
    }

    /** The caller destroys it, so that the runner sees what was left unacked. */
    CachingConnectionFactory connectionFactory() {
        return new CachingConnectionFactory(URI.create(url));
    }

    /** Persistent, which is Spring's default. */
    Message message() {
        return new Message(new byte[bodySize], new MessageProperties());
    }

    IllegalArgumentException unsupported() {
        return new IllegalArgumentException("no variant \"" + variant + "\" for " + work);
    }
}
