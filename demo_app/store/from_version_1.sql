-- Version 1's tables have been renamed old_*, and schema.sql has been run. Everything keeps its id
-- and its position, so cursors still work. The triggers build the index and the totals.

INSERT INTO state (autograph_dropped, autograph_cut, embedder, cursor_key)
    SELECT autograph_dropped, autograph_cut, embedder, cursor_key FROM old_state;
INSERT INTO sqlite_sequence
    SELECT substr(name, length('old_') + 1), seq FROM sqlite_sequence WHERE name GLOB 'old_*';
INSERT INTO facts
    SELECT seq, id, 'default', embed, NULL, expires_at, chars, size, metadata, '', content,
        nullif(for_the_index(content), content)
    FROM old_facts;
INSERT INTO vectors SELECT * FROM old_vectors;
INSERT INTO entities SELECT id, 'default', name FROM old_entities;
INSERT INTO edges SELECT * FROM old_edges;
INSERT INTO autograph_queue SELECT * FROM old_autograph_queue;
INSERT INTO sources
    SELECT rowid, handle, 'default', NULL, NULL, size, mime, metadata, text, bytes_b64
    FROM old_sources;

-- Version 1 only counted the enrichments that it dropped. They are among the facts without any.
INSERT INTO autograph_backlog (fact)
    SELECT id FROM facts
    WHERE (SELECT autograph_dropped FROM state)
        AND NOT EXISTS (SELECT 1 FROM edges WHERE origin = facts.id)
        AND id NOT IN (SELECT fact FROM autograph_queue);
