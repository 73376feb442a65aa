-- Version 4. A later version must migrate from it, and from the earlier ones.

CREATE TABLE state (
    facts INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    sources INTEGER NOT NULL DEFAULT 0,
    source_bytes INTEGER NOT NULL DEFAULT 0,
    autograph_dropped INTEGER NOT NULL DEFAULT 0,
    autograph_cut INTEGER NOT NULL DEFAULT 0,
    embedder TEXT,
    cursor_key BLOB NOT NULL
);

-- Large columns come last, so that reading the others leaves their pages alone.
CREATE TABLE facts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    workspace TEXT NOT NULL,
    embed INTEGER NOT NULL,
    stored_at REAL,  -- version 1 didn't keep it
    expires_at REAL,
    chars INTEGER NOT NULL,
    size INTEGER NOT NULL,
    metadata BLOB NOT NULL,
    labels TEXT NOT NULL,  -- its workspace, as the index has it
    content TEXT NOT NULL,
    indexed TEXT  -- its content as the index has it, where that differs; see words.py
);
CREATE INDEX facts_by_workspace ON facts (workspace);
CREATE INDEX facts_by_expiry ON facts (expires_at) WHERE expires_at IS NOT NULL;

CREATE VIRTUAL TABLE words USING fts5 (
    text, labels, content = '',
    tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
);

CREATE TABLE vectors (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    fact INTEGER NOT NULL UNIQUE,
    vector BLOB NOT NULL
);

CREATE TABLE entities (
    id TEXT PRIMARY KEY, workspace TEXT NOT NULL, name TEXT NOT NULL
) WITHOUT ROWID;

-- A `link` is a caller's. The worker makes the others from the fact in `origin`:
-- `mention` from it to an entity, and `typed` between two entities.
CREATE TABLE edges (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL CHECK (kind IN ('link', 'mention', 'typed')),
    source TEXT NOT NULL,
    target TEXT NOT NULL,
    origin TEXT,
    size INTEGER NOT NULL,
    relation TEXT NOT NULL
);
CREATE INDEX edges_out ON edges (source, kind);
CREATE INDEX edges_in ON edges (target, kind);
CREATE INDEX edges_by_origin ON edges (origin) WHERE origin IS NOT NULL;

CREATE TABLE autograph_queue (seq INTEGER PRIMARY KEY, fact TEXT NOT NULL UNIQUE);
-- The facts that found the queue full, or the store.
CREATE TABLE autograph_backlog (seq INTEGER PRIMARY KEY, fact TEXT NOT NULL UNIQUE);

CREATE TABLE sources (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    handle TEXT NOT NULL UNIQUE,
    workspace TEXT NOT NULL,
    stored_at REAL,
    expires_at REAL,
    size INTEGER NOT NULL,
    mime TEXT,
    metadata BLOB NOT NULL,
    text TEXT NOT NULL,
    bytes_b64 TEXT
);
CREATE INDEX sources_by_workspace ON sources (workspace);
CREATE INDEX sources_by_expiry ON sources (expires_at) WHERE expires_at IS NOT NULL;

CREATE TRIGGER fact_added AFTER INSERT ON facts BEGIN
    UPDATE state SET facts = facts + 1, bytes = bytes + new.size;
    INSERT INTO words (rowid, text, labels)
        VALUES (new.seq, coalesce(new.indexed, new.content), new.labels);
END;
CREATE TRIGGER fact_changed AFTER UPDATE OF size ON facts BEGIN
    UPDATE state SET bytes = bytes + new.size - old.size;
END;
CREATE TRIGGER fact_removed AFTER DELETE ON facts BEGIN
    UPDATE state SET facts = facts - 1, bytes = bytes - old.size;
    INSERT INTO words (words, rowid, text, labels)
        VALUES ('delete', old.seq, coalesce(old.indexed, old.content), old.labels);
    DELETE FROM vectors WHERE fact = old.seq;
    DELETE FROM autograph_queue WHERE fact = old.id;
    DELETE FROM autograph_backlog WHERE fact = old.id;
    DELETE FROM edges WHERE source = old.id OR target = old.id OR origin = old.id;
END;

CREATE TRIGGER edge_added AFTER INSERT ON edges BEGIN
    UPDATE state SET bytes = bytes + new.size;
END;
CREATE TRIGGER edge_removed AFTER DELETE ON edges BEGIN
    UPDATE state SET bytes = bytes - old.size;
    DELETE FROM entities WHERE id IN (old.source, old.target)
        AND NOT EXISTS (SELECT 1 FROM edges WHERE source = entities.id)
        AND NOT EXISTS (SELECT 1 FROM edges WHERE target = entities.id);
END;

CREATE TRIGGER source_added AFTER INSERT ON sources BEGIN
    UPDATE state
        SET sources = sources + 1, source_bytes = source_bytes + new.size, bytes = bytes + new.size;
END;
CREATE TRIGGER source_removed AFTER DELETE ON sources BEGIN
    UPDATE state
        SET sources = sources - 1, source_bytes = source_bytes - old.size, bytes = bytes - old.size;
END;
