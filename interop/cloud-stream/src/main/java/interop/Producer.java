package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.springframework.boot.Banner;
import org.springframework.boot.WebApplicationType;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.cloud.stream.function.StreamBridge;
import org.springframework.messaging.support.MessageBuilder;

/**
 * A Spring Cloud Stream application whose arguments are its properties. It prints a line once its
 * bindings have started. Each line of input is a message: a binding, a key and a body, between tabs.
 */
@EnableAutoConfiguration
public class Producer {
    public static void main(String[] properties) {
        // The input ends with the test process, however that ends.
        try (var input = new BufferedReader(new InputStreamReader(System.in, UTF_8))) {
            StreamBridge bridge = new SpringApplicationBuilder(Producer.class)
                    .web(WebApplicationType.NONE)
                    .bannerMode(Banner.Mode.OFF)
                    .run(properties)
                    .getBean(StreamBridge.class);
            System.out.println("started");
            for (String line; (line = input.readLine()) != null; ) {
                String[] fields = line.split("\t", 3);
                var message = MessageBuilder.withPayload(fields[2]).setHeader("key", fields[1]).build();
                if (!bridge.send(fields[0], message)) {
                    throw new IllegalStateException("Spring did not send " + line);
                }
            }
        } catch (Exception error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }
}
