package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.Collections;
import java.util.Map;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

/**
 * Lets the Rust tests drive Spring AMQP. It prints a loopback port. Each connection to it is one
 * {@link Session}: a broker URL, and then a line of JSON for each command and each answer.
 */
public final class Main {
    static final JsonMapper JSON = new JsonMapper();

    public static void main(String[] arguments) throws IOException {
        var server = new ServerSocket(0, 0, InetAddress.getByName("127.0.0.1"));
        new Thread(() -> accept(server)).start();
        System.out.println(server.getLocalPort());
        // The input ends with the test process, however that ends.
        System.in.transferTo(OutputStream.nullOutputStream());
        Runtime.getRuntime().halt(0);
    }

    private static void accept(ServerSocket server) {
        try {
            while (true) {
                Socket socket = server.accept();
                new Thread(() -> serve(socket)).start();
            }
        } catch (IOException error) {
            error.printStackTrace();
        }
    }

    private static void serve(Socket socket) {
        try (socket;
                var input = new BufferedReader(new InputStreamReader(socket.getInputStream(), UTF_8));
                var output = new PrintWriter(socket.getOutputStream(), true, UTF_8);
                var session = new Session(input.readLine())) {
            for (String line; (line = input.readLine()) != null; ) {
                output.println(JSON.writeValueAsString(answer(session, JSON.readTree(line))));
            }
        } catch (IOException error) {
            error.printStackTrace();
        }
    }

    private static Map<String, Object> answer(Session session, JsonNode request) {
        try {
            Object result = session.run(request.get(0).asString(), request.get(1));
            return Collections.singletonMap("Ok", result);
        } catch (Exception error) {
            var trace = new StringWriter();
            error.printStackTrace(new PrintWriter(trace));
            return Map.of("Err", trace.toString());
        }
    }
}
