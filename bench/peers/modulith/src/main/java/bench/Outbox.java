package bench;

import bench.Application.Placed;
import java.net.URI;
import java.util.List;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.boot.SpringApplication;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.modulith.events.IncompleteEventPublications;
import org.springframework.modulith.events.core.EventPublicationRepository;
import org.springframework.modulith.events.core.PublicationTargetIdentifier;
import org.springframework.modulith.events.core.TargetEventPublication;
import org.springframework.modulith.events.support.EventExternalizerModuleListener;
import org.springframework.transaction.event.TransactionalApplicationListenerMethodAdapter;
import org.springframework.transaction.support.TransactionTemplate;

/** The application of one run, with its event publication registry. */
final class Outbox {
    private final ConfigurableApplicationContext context;
    private final TransactionTemplate transactions;
    private final JdbcTemplate jdbc;
    private final PublicationTargetIdentifier externalizer;
    private boolean relaying;

    Outbox(Job job) throws NoSuchMethodException {
        if (!job.text("variant").equals("confirmed") || job.number("delay_ms") != 0) {
            throw new IllegalArgumentException("only the variant \"confirmed\" is written, with no delay");
        }
        URI store = URI.create(job.text("store_url"));
        String[] user = store.getUserInfo().split(":");
        context = SpringApplication.run(Application.class,
                "--spring.rabbitmq.addresses=" + job.text("url"),
                "--spring.datasource.url=jdbc:postgresql://" + store.getHost() + ":" + store.getPort() + store.getPath(),
                "--spring.datasource.username=" + user[0],
                "--spring.datasource.password=" + user[1]);
        transactions = context.getBean(TransactionTemplate.class);
        jdbc = context.getBean(JdbcTemplate.class);
        String queue = job.text("queue");
        context.getBean(RabbitTemplate.class).execute(channel -> channel.queueBind(queue, Application.EXCHANGE, queue));

        var type = EventExternalizerModuleListener.class;
        var listener = new TransactionalApplicationListenerMethodAdapter("", type, type.getMethod("externalize", Object.class));
        externalizer = PublicationTargetIdentifier.of(listener.getListenerId());
    }

    /** A published event leaves at its commit. So a backlog is stored as a crash would have left it. */
    void commit(List<Placed> events) {
        transactions.executeWithoutResult(status -> {
            jdbc.execute("SET LOCAL synchronous_commit = on");
            for (Placed event : events) {
                if (relaying) {
                    context.publishEvent(event);
                } else {
                    context.getBean(EventPublicationRepository.class).create(TargetEventPublication.of(event, externalizer));
                }
            }
        });
    }

    void relay() {
        relaying = true;
        context.getBean(IncompleteEventPublications.class).resubmitIncompletePublications(publication -> true);
    }

    void close() {
        context.close();
    }
}
