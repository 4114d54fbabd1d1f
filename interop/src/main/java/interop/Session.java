package interop;

import java.net.URI;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import tools.jackson.databind.JsonNode;

/** The Spring application of one test, on that test's virtual host. */
final class Session implements AutoCloseable {
    private final CachingConnectionFactory connections;
    private final AnnotationConfigApplicationContext context = new AnnotationConfigApplicationContext();

    Session(String url) {
        connections = new CachingConnectionFactory(URI.create(url));
    }

    Object run(String command, JsonNode arguments) throws Exception {
        var client = new Client(connections, arguments);
        return switch (command) {
            case "send" -> client.send();
            case "sendBatch" -> client.sendBatch();
            case "receive" -> client.receive();
            case "request" -> client.request();
            case "listen" -> start(Services.class, Class.forName("interop.Services$" + arguments.asString()));
            case "ship" -> start(Shipping.class);
            case "stop" -> stop();
            case "declare" -> Topology.declare(new RabbitAdmin(connections), arguments.asString());
            case "defaults" -> Settings.defaults(connections);
            case "containerSettings" -> Settings.ofContainers();
            default -> throw new IllegalArgumentException("no command is named " + command);
        };
    }

    private Void start(Class<?>... components) {
        context.registerBean(ConnectionFactory.class, () -> connections);
        context.registerBean(RabbitAdmin.class, () -> new RabbitAdmin(connections));
        context.register(components);
        context.refresh();
        return null;
    }

    private Void stop() {
        context.stop();
        return null;
    }

    @Override
    public void close() {
        context.close();
        connections.destroy();
    }
}
