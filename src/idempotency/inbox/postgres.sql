CREATE TABLE IF NOT EXISTS rabbit_listener_inbox (
    key        BYTEA PRIMARY KEY,
    record     BYTEA NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL
);
CREATE INDEX IF NOT EXISTS rabbit_listener_inbox_expiry ON rabbit_listener_inbox (expires_at);
