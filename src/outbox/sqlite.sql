CREATE TABLE IF NOT EXISTS rabbit_listener_outbox (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    key        INTEGER NOT NULL,
    message    BLOB NOT NULL,
    created_at REAL NOT NULL DEFAULT (unixepoch('subsec'))
);

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_scheduled (
    id         INTEGER PRIMARY KEY,
    key        INTEGER NOT NULL,
    message    BLOB NOT NULL,
    message_id BLOB NOT NULL,
    due_at     REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_scheduled_due
    ON rabbit_listener_outbox_scheduled (due_at);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_scheduled_message
    ON rabbit_listener_outbox_scheduled (message_id);

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_held (
    id         INTEGER PRIMARY KEY,
    key        INTEGER NOT NULL,
    message    BLOB NOT NULL,
    created_at REAL NOT NULL,
    attempts   INTEGER NOT NULL DEFAULT 0,
    error      TEXT,
    due_at     REAL
);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_held_key ON rabbit_listener_outbox_held (key);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_held_due
    ON rabbit_listener_outbox_held (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_relays (
    id         INTEGER PRIMARY KEY,
    shards     INTEGER NOT NULL,
    expires_at REAL NOT NULL
);
