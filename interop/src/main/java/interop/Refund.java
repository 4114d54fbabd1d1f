package interop;

/** A JSON payload of the same shape as an {@link Order}, so that only its type id tells it apart. */
public record Refund(int id, String item) {}
