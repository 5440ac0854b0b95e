-- The file search path: the schemas whose files a script sees.

-- A Teradata database named sto is the schema "STO", since the name is taken.
CREATE OR REPLACE FUNCTION sto._schema_named(item text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    typed text := sto._unquote(item);
BEGIN
    RETURN (
        SELECT nspname FROM pg_namespace
        WHERE nspname IN (typed, CASE WHEN typed = item THEN lower(item) END, CASE lower(typed) WHEN 'sto' THEN 'STO' END)
        ORDER BY nspname = 'sto', nspname = typed LIMIT 1);
END $$;

-- A folder keeps the spelling that was typed, so that ./myDB/ reaches the schema mydb.
CREATE OR REPLACE FUNCTION sto._path_schemas(file_path text, role oid) RETURNS TABLE (folder text, schema text, namespace oid)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item text;
BEGIN
    FOREACH item IN ARRAY sto._split(nullif(btrim(file_path), ''), 'the file path', 'ST001') LOOP
        folder := sto._unquote(item);
        schema := sto._schema_named(item);
        -- By OID, because under REPEATABLE READ the name may be another schema's by now.
        namespace := (SELECT oid FROM pg_namespace WHERE nspname = schema);
        IF has_schema_privilege(role, namespace, 'USAGE') IS NULL THEN
            PERFORM sto._refuse('ST104', format('schema %s does not exist', item),
                'Create the schema, or correct sto.file_path or the file_path option.');
        ELSIF NOT has_schema_privilege(role, namespace, 'USAGE') THEN
            PERFORM sto._refuse('42501', format('permission denied for the files of schema %I', schema),
                format('Ask its owner for: GRANT USAGE ON SCHEMA %I TO %s', schema, role::regrole));
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION sto._current_role() RETURNS oid
LANGUAGE sql STABLE
RETURN quote_ident(current_user)::regrole::oid;

CREATE OR REPLACE FUNCTION sto._spell_file_path(given text, current_schema_name name) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    chosen text := coalesce(given, nullif(current_setting('sto.file_path', true), ''));
BEGIN
    IF chosen IS NULL THEN
        RETURN coalesce(quote_ident(current_schema_name), '');
    ELSIF given IS NULL AND NOT pg_has_role(session_user, current_user, 'MEMBER') THEN
        PERFORM sto._refuse('42501', format('sto.file_path cannot choose the files for code that has the rights of %I', current_user),
            'In a SECURITY DEFINER function, pass file_path, or schema to the file functions. Or RESET sto.file_path.');
    ELSIF given IS NULL THEN
        -- Like search_path, the setting may name schemas that are yet to be made. Not the first: files go there.
        chosen := (
            SELECT string_agg(item, ', ' ORDER BY n)
            FROM unnest(sto._split(chosen, 'the file path', 'ST001')) WITH ORDINALITY AS listed(item, n)
            WHERE n = 1 OR sto._schema_named(item) IS NOT NULL);
    END IF;
    RETURN array_to_string(ARRAY(
        SELECT CASE WHEN folder = schema THEN quote_ident(schema) ELSE folder END
        FROM sto._path_schemas(chosen, sto._current_role())), ', ');
END $$;

-- The path in force, spelled so that it means the same when it is stored and read later.
CREATE OR REPLACE FUNCTION sto.file_path() RETURNS text
LANGUAGE sql STABLE
RETURN sto._spell_file_path(NULL, current_schema());
