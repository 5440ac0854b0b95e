-- Schemas and owners are stored by name: a regnamespace column blocks pg_upgrade, and a regrole
-- column fails to restore where the role is missing.

CREATE TABLE sto._installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- NULL when the database has no engine.
    python text,
    relay text,
    bubblewrap text,
    ticket_secret text NOT NULL DEFAULT gen_random_uuid()::text || gen_random_uuid()::text
);
INSERT INTO sto._installation DEFAULT VALUES;

CREATE TABLE sto._files (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    schema text NOT NULL,
    identifier text NOT NULL,
    file_name text NOT NULL,
    size bigint NOT NULL,
    checksum text NOT NULL,
    is_binary boolean NOT NULL,
    owner text NOT NULL,
    installed_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (schema, file_name)
);
CREATE UNIQUE INDEX ON sto._files (schema, lower(identifier));

-- In parts, because pg_dump cannot write one bytea of 512 MiB.
CREATE TABLE sto._file_parts (
    file_id bigint REFERENCES sto._files ON DELETE CASCADE,
    start bigint,
    content bytea NOT NULL,
    PRIMARY KEY (file_id, start)
);

CREATE TYPE sto.shipped_file AS (file_name text, content bytea);

CREATE TABLE sto._limits (
    name text PRIMARY KEY,
    value numeric NOT NULL
);

CREATE TABLE sto._authorizations (
    name text PRIMARY KEY,
    network boolean NOT NULL,
    read_folders text[] NOT NULL,
    write_folders text[] NOT NULL,
    secrets jsonb NOT NULL,
    limits jsonb NOT NULL
);
-- pg_read_all_data may read pg_statistic and TOAST tables, which row-level security does not cover.
ALTER TABLE sto._authorizations ALTER secrets SET STATISTICS 0, ALTER secrets SET STORAGE MAIN;

-- A grant holds while both the role and its name match, so it never passes to a new role that
-- reuses either one.
CREATE TABLE sto._authorization_grants (
    name text REFERENCES sto._authorizations ON DELETE CASCADE,
    role regrole,
    role_name text NOT NULL,
    PRIMARY KEY (name, role)
);

-- The records of runs whose engine was not on the server. The server's own are files.
CREATE TABLE sto._run_records (
    run_id uuid PRIMARY KEY,
    role text NOT NULL,
    record jsonb NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON sto._run_records (updated_at);

CREATE TABLE sto._instance_records (
    run_id uuid NOT NULL REFERENCES sto._run_records ON DELETE CASCADE,
    record jsonb NOT NULL
);
CREATE INDEX ON sto._instance_records (run_id);
