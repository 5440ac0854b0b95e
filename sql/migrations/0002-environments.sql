CREATE TABLE sto._environments (
    name text PRIMARY KEY,
    requirements text NOT NULL,
    -- Such as 3.12. This and the next two are unknown only inside the transaction that resolves them.
    python text,
    -- A requirements file with exact versions and hashes, and its SHA-256.
    pins text,
    lock text,
    -- Its secrets and folders serve builds on the server.
    auth text REFERENCES sto._authorizations ON DELETE SET NULL,
    owner text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
