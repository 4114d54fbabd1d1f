package bench;

import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Map;
import java.util.stream.Collectors;

/** A {@code contest::Job}, by the names of its fields. */
record Job(Map<String, String> fields) {
    static Job parse(String line) {
        return new Job(Arrays.stream(line.split("&")).map(pair -> pair.split("=", 2)).collect(
                Collectors.toMap(pair -> pair[0], pair -> URLDecoder.decode(pair[1], StandardCharsets.UTF_8))));
    }

    String text(String name) {
        return fields.get(name);
    }

    int number(String name) {
        return Integer.parseInt(text(name));
    }

    String body(long stamp) {
        String digits = Long.toString(stamp);
        return "0".repeat(16 - digits.length()) + digits + "x".repeat(number("body_size") - 16);
    }
}
