package interop;

/** A JSON payload. */
public record Order(int id, String item) {}
