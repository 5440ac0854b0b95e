-- The right to COPY to a file, for sto._write_bytes. It gives sto_owner nothing that running programs does not.

DO $$
BEGIN
    IF (SELECT python IS NOT NULL FROM sto._installation) THEN
        IF NOT pg_has_role('sto_owner', 'pg_write_server_files', 'USAGE') THEN
            GRANT pg_write_server_files TO sto_owner;
        END IF;
    END IF;
EXCEPTION WHEN unique_violation THEN
    -- An install into another database granted it just now.
    NULL;
END $$;
