package interop;

import static interop.Main.JSON;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import org.springframework.amqp.core.Address;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.core.MessageProperties;
import org.springframework.amqp.rabbit.AsyncRabbitTemplate;
import org.springframework.amqp.rabbit.batch.SimpleBatchingStrategy;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.core.BatchingRabbitTemplate;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.amqp.support.converter.JacksonJsonMessageConverter;
import org.springframework.amqp.support.converter.SimpleMessageConverter;
import org.springframework.amqp.support.postprocessor.DeflaterPostProcessor;
import org.springframework.amqp.support.postprocessor.DelegatingDecompressingPostProcessor;
import org.springframework.amqp.support.postprocessor.GUnzipPostProcessor;
import org.springframework.amqp.support.postprocessor.GZipPostProcessor;
import org.springframework.amqp.support.postprocessor.ZipPostProcessor;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;
import tools.jackson.databind.JsonNode;

/** Spring's templates. Whatever the options do not set keeps Spring's default. */
record Client(ConnectionFactory connections, JsonNode options) {
    private static final long PATIENCE = 25_000;

    Void send() {
        sendWith(configure(new RabbitTemplate(connections)));
        return null;
    }

    /** Sends all the payloads as one batch. */
    Void sendBatch() {
        var scheduler = new ThreadPoolTaskScheduler();
        scheduler.initialize();
        try {
            var strategy = new SimpleBatchingStrategy(payloads().size(), 1 << 20, PATIENCE);
            sendWith(configure(new BatchingRabbitTemplate(connections, strategy, scheduler)));
            return null;
        } finally {
            scheduler.shutdown();
        }
    }

    private void sendWith(RabbitTemplate template) {
        var to = new Address(option("to"));
        for (Object payload : payloads()) {
            template.convertAndSend(to.getExchangeName(), to.getRoutingKey(), payload, this::setProperties);
        }
    }

    Map<String, Object> receive() {
        var template = configure(new RabbitTemplate(connections));
        Message message = Objects.requireNonNull(template.receive(option("from"), PATIENCE), "nothing came");
        return Map.of(
                "payload", Describe.value(template.getMessageConverter().fromMessage(message)),
                "properties", Describe.properties(message.getMessageProperties()),
                "headers", Describe.entries(message.getMessageProperties().getHeaders()));
    }

    /** Sends each payload as a request, and describes the replies. */
    List<Object> request() {
        var template = configure(new RabbitTemplate(connections));
        template.setRoutingKey(option("to"));
        template.setReplyTimeout(PATIENCE);
        template.setUseTemporaryReplyQueues(options.has("temporaryQueues"));
        var replies = new SimpleMessageListenerContainer(connections);
        if (options.has("replyQueue")) {
            replies.setQueueNames(option("replyQueue"));
        }
        try {
            return options.has("async") ? requestAtOnce(template, replies) : requestInTurn(template, replies);
        } finally {
            replies.destroy();
            template.destroy();
        }
    }

    private List<Object> requestInTurn(RabbitTemplate template, SimpleMessageListenerContainer replies) {
        if (options.has("replyQueue")) {
            template.setReplyAddress(option("replyAddress"));
            replies.setMessageListener(template);
            replies.start();
        }
        return payloads().stream().map(template::convertSendAndReceive).map(Describe::value).toList();
    }

    private List<Object> requestAtOnce(RabbitTemplate template, SimpleMessageListenerContainer replies) {
        var async = options.has("replyQueue")
                ? new AsyncRabbitTemplate(template, replies, option("replyAddress"))
                : new AsyncRabbitTemplate(template);
        async.setReceiveTimeout(PATIENCE);
        async.start();
        try {
            List<CompletableFuture<Object>> pending = new ArrayList<>();
            payloads().forEach(payload -> pending.add(async.convertSendAndReceive(payload)));
            return pending.stream().map(CompletableFuture::join).map(Describe::value).toList();
        } finally {
            async.stop();
        }
    }

    private RabbitTemplate configure(RabbitTemplate template) {
        if (options.has("json")) {
            var converter = new JacksonJsonMessageConverter(Order.class.getPackageName());
            converter.setDefaultCharset(option("charset"));
            template.setMessageConverter(converter);
        } else {
            var converter = new SimpleMessageConverter();
            converter.setDefaultCharset(option("charset"));
            converter.addAllowedListPatterns("java.lang.*");
            template.setMessageConverter(converter);
        }
        for (JsonNode format : options.path("compress")) {
            template.addBeforePublishPostProcessors(switch (format.asString()) {
                case "gzip" -> new GZipPostProcessor();
                case "deflate" -> new DeflaterPostProcessor();
                case "zip" -> new ZipPostProcessor();
                default -> throw new IllegalArgumentException("no format is named " + format);
            });
        }
        if (options.has("decompress")) {
            template.setAfterReceivePostProcessors("gzip".equals(option("decompress"))
                    ? new GUnzipPostProcessor()
                    : new DelegatingDecompressingPostProcessor());
        }
        return template;
    }

    private Message setProperties(Message message) {
        MessageProperties properties = message.getMessageProperties();
        if (options.has("id")) {
            properties.setMessageId(option("id"));
        }
        properties.setReplyTo(option("replyTo"));
        if (options.has("everything")) {
            Samples.setEverything(properties);
        }
        return message;
    }

    /** A string stands for itself, and anything else is a pair of a class name and a value. */
    private List<Object> payloads() {
        return options.get("payloads").valueStream().map(Client::payload).toList();
    }

    private static Object payload(JsonNode payload) {
        if (payload.isString()) {
            return payload.asString();
        }
        Class<?> type = switch (payload.get(0).asString()) {
            case "byte[]" -> byte[].class;
            case "Long" -> Long.class;
            case "Order" -> Order.class;
            case "Order[]" -> Order[].class;
            case "Refund" -> Refund.class;
            default -> throw new IllegalArgumentException("no payload is like " + payload);
        };
        return JSON.treeToValue(payload.get(1), type);
    }

    private String option(String name) {
        return options.has(name) ? options.get(name).asString() : null;
    }
}
