-- no-transaction
CREATE INDEX CONCURRENTLY authors_descending ON authors (id DESC);
