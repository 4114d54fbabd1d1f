CREATE TABLE IF NOT EXISTS rabbit_listener_outbox (
    id         BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key        BIGINT NOT NULL,
    message    BYTEA NOT NULL,
    created_at TIMESTAMPTZ NOT NULL DEFAULT clock_timestamp(),
    xid        XID8 NOT NULL DEFAULT pg_current_xact_id()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_xid ON rabbit_listener_outbox (xid);

-- A transaction that has sent with keys locks them at its commit, all at once and in order, so that
-- senders cannot deadlock each other. Its rows then draw new ids, which puts each key's ids in commit order.
CREATE OR REPLACE FUNCTION rabbit_listener_outbox_order() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    keys TEXT := current_setting('rabbit_listener.keys');
BEGIN
    -- An assignment costs a fraction of a query.
    IF keys = 'all' THEN
        keys := pg_advisory_xact_lock(1919706232, 0);
    ELSIF strpos(keys, ',') > 0 THEN
        PERFORM pg_advisory_xact_lock_shared(1919706232, 0), pg_advisory_xact_lock(key)
        FROM unnest(string_to_array(keys, ',')::BIGINT[]) AS key ORDER BY key;
    ELSIF keys <> '' THEN
        keys := pg_advisory_xact_lock_shared(1919706232, 0)::TEXT || pg_advisory_xact_lock(keys::BIGINT);
    END IF;
    keys := set_config('rabbit_listener.keys', '', true);
    -- Through an index, serializable transactions would fail each other.
    IF pg_table_is_visible(TG_RELID) THEN
        UPDATE rabbit_listener_outbox SET id = DEFAULT WHERE ctid = NEW.ctid;
    ELSE
        EXECUTE format('UPDATE %s SET id = DEFAULT WHERE ctid = $1', TG_RELID::regclass) USING NEW.ctid;
    END IF;
    RETURN NULL;
END $$;
DO $$ BEGIN
    CREATE CONSTRAINT TRIGGER rabbit_listener_outbox_order AFTER INSERT ON rabbit_listener_outbox
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
    WHEN (current_setting('rabbit_listener.keys', true) <> '')
    EXECUTE FUNCTION rabbit_listener_outbox_order();
EXCEPTION WHEN duplicate_object THEN NULL;
END $$;

CREATE TABLE IF NOT EXISTS rabbit_listener_outbox_scheduled (
    id         BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key        BIGINT NOT NULL,
    message    BYTEA NOT NULL,
    message_id BYTEA NOT NULL,
    due_at     TIMESTAMPTZ NOT NULL,
    xid        XID8 NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX IF NOT EXISTS rabbit_listener_outbox_scheduled_xid
    ON rabbit_listener_outbox_scheduled (xid);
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
