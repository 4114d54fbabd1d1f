CREATE TABLE IF NOT EXISTS rabbit_listener_inbox (
    key        BLOB PRIMARY KEY NOT NULL,
    record     BLOB NOT NULL,
    expires_at INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS rabbit_listener_inbox_expiry ON rabbit_listener_inbox (expires_at);
