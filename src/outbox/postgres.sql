CREATE TABLE IF NOT EXISTS rabbit_listener_outbox (
    id         BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key        BIGINT NOT NULL,
    message    BYTEA NOT NULL,
    created_at TIMESTAMPTZ NOT NULL DEFAULT clock_timestamp(),
    xid        XID8 NOT NULL DEFAULT pg_current_xact_id()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_xid ON rabbit_listener_outbox (xid);

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_scheduled (
    id         BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key        BIGINT NOT NULL,
    message    BYTEA NOT NULL,
    message_id BYTEA NOT NULL,
    due_at     TIMESTAMPTZ NOT NULL
);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_scheduled_due
    ON rabbit_listener_outbox_scheduled (due_at, id);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_scheduled_message
    ON rabbit_listener_outbox_scheduled (message_id);

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_held (
    id         BIGINT PRIMARY KEY,
    key        BIGINT NOT NULL,
    message    BYTEA NOT NULL,
    created_at TIMESTAMPTZ NOT NULL,
    attempts   INTEGER NOT NULL DEFAULT 0,
    error      TEXT,
    due_at     TIMESTAMPTZ
);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_held_key
    ON rabbit_listener_outbox_held (key, id);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_held_due
    ON rabbit_listener_outbox_held (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_relays (
    id         BIGINT PRIMARY KEY,
    shards     BIGINT NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL
);
