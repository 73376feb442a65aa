-- Versions 2 to 4 have the same tables. Each folds more of what is not ASCII for the index.

CREATE TEMP TABLE changed AS
    SELECT seq FROM facts WHERE for_the_index(content) != coalesce(indexed, content);
INSERT INTO words (words, rowid, text, labels)
    SELECT 'delete', seq, coalesce(indexed, content), labels FROM facts WHERE seq IN changed;
UPDATE facts SET indexed = nullif(for_the_index(content), content) WHERE seq IN changed;
INSERT INTO words (rowid, text, labels)
    SELECT seq, coalesce(indexed, content), labels FROM facts WHERE seq IN changed;
DROP TABLE changed;
