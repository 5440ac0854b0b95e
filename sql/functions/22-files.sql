-- The file catalog.

CREATE OR REPLACE VIEW sto.files WITH (security_barrier) AS
SELECT schema, identifier, file_name, size, checksum, is_binary, owner, installed_at,
    (SELECT coalesce(string_agg(content, '' ORDER BY start), '') FROM sto._file_parts WHERE file_id = id) AS content
FROM sto._files JOIN sto._live_schemas USING (schema_id)
WHERE has_schema_privilege(namespace, 'USAGE');

COMMENT ON VIEW sto.files IS 'The installed files of the schemas that you may use';
COMMENT ON COLUMN sto.files.identifier IS 'The name by which to replace or remove it';
COMMENT ON COLUMN sto.files.file_name IS 'The name under which a script finds it';
COMMENT ON COLUMN sto.files.size IS 'In bytes';
COMMENT ON COLUMN sto.files.checksum IS 'SHA-256';
COMMENT ON COLUMN sto.files.is_binary IS 'Otherwise it is text, and has lost any byte order mark and CRLF';

CREATE OR REPLACE FUNCTION sto._check_name_and_size(file_name text, size bigint) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    size_limit numeric := (SELECT value FROM sto.limits WHERE name = 'file');
BEGIN
    IF coalesce(file_name, '') IN ('', '.', '..') OR file_name ~ $re$[/\\\x01-\x1f\x7f]$re$
        OR octet_length(convert_to(file_name, 'UTF8')) > 255
    THEN
        PERFORM sto._refuse('ST103', format('%L is not a plain file name', file_name),
            'Give a name such as mapper.py: no folder, no control character, and at most 255 bytes.');
    ELSIF size IS NULL THEN
        PERFORM sto._refuse('ST103', format('the content of %s is NULL', file_name), 'Give text or bytea.');
    ELSIF size > size_limit THEN
        PERFORM sto._refuse('ST401',
            format('%s has %s bytes, over the file limit of %s', file_name, size, pg_size_pretty(size_limit)),
            'Split the file, or ask an administrator to raise the limit: sto.set_limit(''file'', ...).');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sto._check_file(file_name text, content bytea) RETURNS void
LANGUAGE sql STABLE
RETURN sto._check_name_and_size(file_name, length(content));

CREATE OR REPLACE FUNCTION sto._parts(whole bytea) RETURNS TABLE (start bigint, content bytea)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT skipped, substr(whole, skipped + 1, 1048576) FROM generate_series(0, length(whole) - 1, 1048576) AS skipped;
END;

CREATE OR REPLACE FUNCTION sto._shipped(file_names text[], contents bytea[]) RETURNS sto.shipped_file[]
LANGUAGE sql IMMUTABLE
RETURN (SELECT array_agg(ROW(file_name, content)::sto.shipped_file) FROM unnest(file_names, contents) AS listed(file_name, content));

-- A shell cannot run CRLF lines, nor a #! line behind a byte order mark.
CREATE OR REPLACE FUNCTION sto._unix_text(file_name text, content bytea) RETURNS bytea
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF position(decode('00', 'hex') IN content) > 0 THEN
        PERFORM sto._refuse('ST103', format('%s holds NUL bytes, so it is binary or UTF-16', file_name),
            'Install it as a binary file, or save it as UTF-8.');
    END IF;
    IF substr(content, 1, 3) = decode('efbbbf', 'hex') THEN
        content := substr(content, 4);
    END IF;
    RETURN decode(replace(encode(content, 'escape'), E'\r\n', E'\n'), 'escape');
END $$;

CREATE OR REPLACE FUNCTION sto._home_path(named_schema text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN named_schema IS NULL THEN sto.file_path() ELSE quote_ident(named_schema) END;

-- The schema that a change goes to, once the caller is known to have the right to make it.
CREATE OR REPLACE FUNCTION sto._author_schema(caller oid, file_path text) RETURNS regnamespace
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regnamespace := (SELECT namespace FROM sto._path_schemas(file_path, caller) LIMIT 1);
BEGIN
    IF target IS NULL OR starts_with(sto._unquote(target::text), 'pg_') THEN
        PERFORM sto._refuse('ST104', 'no schema has been selected for the file',
            'Pass schema => ''name'' or SET sto.file_path. System and temporary schemas hold no files.');
    ELSIF NOT has_schema_privilege(caller, target, 'CREATE') THEN
        PERFORM sto._refuse('42501', format('permission denied to change the files of schema %s', target),
            format('Ask its owner for: GRANT CREATE ON SCHEMA %s TO %s', target, caller::regrole));
    END IF;
    RETURN target;
END $$;

-- As with tables, a file belongs to its owner and to its schema's owner.
CREATE OR REPLACE FUNCTION sto._delete_file(caller oid, target regnamespace, target_id text, file_identifier text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    file_owner text;
BEGIN
    DELETE FROM sto._files WHERE schema_id = target_id AND lower(identifier) = lower(file_identifier)
    RETURNING owner INTO file_owner;
    IF FOUND AND NOT EXISTS (
        SELECT FROM pg_roles, pg_namespace
        WHERE pg_namespace.oid = target AND (rolname = file_owner OR pg_roles.oid = nspowner)
            AND pg_has_role(caller, pg_roles.oid, 'USAGE'))
    THEN
        PERFORM sto._refuse('42501', format('file %L belongs to %I', file_identifier, file_owner),
            'Only its owner or the schema''s owner may replace or remove it.');
    END IF;
    RETURN file_owner;
END $$;

CREATE OR REPLACE FUNCTION sto._store_file(
    ticket text, file_path text, new_identifier text, new_name text, whole bytea,
    keep_bytes boolean, replacing boolean
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    caller oid := sto._caller(ticket, 'sto_author');
    target regnamespace := sto._author_schema(caller, file_path);
    target_id text := sto._schema_id(target);
    file_owner text;
    new_id bigint;
    rival sto._files;
BEGIN
    IF length(btrim(coalesce(new_identifier, ''))) = 0 OR length(new_identifier) > 128 THEN
        PERFORM sto._refuse('ST103', format('%L cannot identify a file', new_identifier), 'Use 1 to 128 characters.');
    END IF;
    PERFORM sto._check_file(new_name, whole);
    IF NOT keep_bytes THEN
        whole := sto._unix_text(new_name, whole);
    END IF;
    -- Goes round again only if another session has just replaced or removed the same file.
    LOOP
        IF replacing THEN
            file_owner := sto._delete_file(caller, target, target_id, new_identifier);
        END IF;
        INSERT INTO sto._files (schema_id, identifier, file_name, size, checksum, is_binary, owner)
        VALUES (target_id, new_identifier, new_name, length(whole), encode(sha256(whole), 'hex'), keep_bytes,
            coalesce(file_owner, pg_get_userbyid(caller)))
        ON CONFLICT DO NOTHING RETURNING id INTO new_id;
        EXIT WHEN FOUND;
        SELECT * INTO rival FROM sto._files
        WHERE schema_id = target_id AND (lower(identifier) = lower(new_identifier) OR file_name = new_name);
        IF FOUND AND (NOT replacing OR lower(rival.identifier) <> lower(new_identifier)) THEN
            PERFORM sto._refuse('ST101',
                format('file %L (%s) is already installed in schema %s', rival.identifier, rival.file_name, target),
                'Replace it under that identifier, remove it first, or choose another identifier and file name.');
        END IF;
    END LOOP;
    INSERT INTO sto._file_parts SELECT new_id, * FROM sto._parts(whole);
END $$;

CREATE OR REPLACE FUNCTION sto._remove_file(ticket text, file_path text, identifier text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket, 'sto_author');
    target regnamespace := sto._author_schema(caller, file_path);
    target_id text := sto._schema_id(target);
BEGIN
    -- Goes round again only if another session has just replaced the file.
    WHILE sto._delete_file(caller, target, target_id, identifier) IS NULL LOOP
        IF NOT EXISTS (
            SELECT FROM sto._files AS file WHERE schema_id = target_id AND lower(file.identifier) = lower(_remove_file.identifier))
        THEN
            PERFORM sto._refuse('ST102', format('no file %L is installed in schema %s', identifier, target),
                'Give the identifier, not the file name. sto.files lists both.');
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION sto.install_file(
    identifier text, file_name text, content bytea, schema text DEFAULT NULL, is_binary boolean DEFAULT true
) RETURNS void
LANGUAGE sql
RETURN sto._store_file(sto._ticket(), sto._home_path(schema), identifier, file_name, content, is_binary, false);

CREATE OR REPLACE FUNCTION sto.replace_file(
    identifier text, file_name text, content bytea, schema text DEFAULT NULL, is_binary boolean DEFAULT true
) RETURNS void
LANGUAGE sql
RETURN sto._store_file(sto._ticket(), sto._home_path(schema), identifier, file_name, content, is_binary, true);

CREATE OR REPLACE FUNCTION sto.install_file(identifier text, file_name text, content text, schema text DEFAULT NULL)
RETURNS void LANGUAGE sql
RETURN sto.install_file(identifier, file_name, convert_to(content, 'UTF8'), schema, false);

CREATE OR REPLACE FUNCTION sto.replace_file(identifier text, file_name text, content text, schema text DEFAULT NULL)
RETURNS void LANGUAGE sql
RETURN sto.replace_file(identifier, file_name, convert_to(content, 'UTF8'), schema, false);

CREATE OR REPLACE FUNCTION sto.remove_file(identifier text, schema text DEFAULT NULL) RETURNS void
LANGUAGE sql
RETURN sto._remove_file(sto._ticket(), sto._home_path(schema), identifier);
