-- The table that script_into creates or appends to.

-- What the script must print when the call has no `returns`: a row of the table or type.
CREATE OR REPLACE FUNCTION sto._default_returns(type_id regtype, with_generated boolean) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT CASE typrelid WHEN 0 THEN 'value ' || format_type(oid, -1) ELSE sto._column_list((
            SELECT jsonb_agg(col) FROM jsonb_array_elements(sto._table_columns(typrelid)) AS col
            WHERE with_generated OR NOT (col->'generated')::boolean)) END
        FROM pg_type WHERE oid = type_id);
END $$;

-- Where two lists of columns are matched by position, a name that both have must be at the same one.
CREATE OR REPLACE FUNCTION sto._check_positions(given jsonb, given_in text, expected jsonb, expected_in text, hint text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._refuse('ST005',
        format('column %I is number %s in %s, but number %s in %s', ours.col->>'name', ours.n, given_in, theirs.n, expected_in), hint)
    FROM jsonb_array_elements(given) WITH ORDINALITY AS ours(col, n)
    JOIN jsonb_array_elements(expected) WITH ORDINALITY AS theirs(col, n) ON lower(ours.col->>'name') = lower(theirs.col->>'name')
    WHERE jsonb_array_length(given) = jsonb_array_length(expected)
        AND lower(ours.col->>'name') <> lower(expected->(ours.n::int - 1)->>'name')
    ORDER BY ours.n LIMIT 1;
END $$;

CREATE OR REPLACE FUNCTION sto._target_returns(caller_path text, target text, source text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relation regclass := sto._relation(caller_path, target);
BEGIN
    IF relation IS NOT NULL AND source IS NOT NULL THEN
        PERFORM sto._check_positions(sto._source(caller_path, source)->'columns', 'the source',
            jsonb_path_query_array(sto._table_columns(relation), '$[*] ? (@.generated == false)'), target,
            'Say what the script prints: returns => ''*'' for the source''s columns, or a list.');
    END IF;
    RETURN sto._default_returns((SELECT reltype FROM pg_class WHERE oid = relation), false);
END $$;

-- The name of a table that is yet to be made. What would stop that is refused before any script starts.
CREATE OR REPLACE FUNCTION sto._new_table(caller_path text, target text, columns jsonb) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text := sto._object_name(target, 'ST006');
    parts text[] := parse_ident(name);
    schema text := coalesce(parts[cardinality(parts) - 1], sto._evaluate(caller_path, 'SELECT current_schema'));
    reserved text := (
        SELECT attname FROM pg_attribute, jsonb_array_elements(columns) AS col
        WHERE attrelid = 'pg_class'::regclass AND attnum < 0 AND attname = col->>'name' LIMIT 1);
BEGIN
    IF reserved IS NOT NULL THEN
        PERFORM sto._refuse('ST006', format('no table can have a column named %s', reserved), 'Give it another name in returns.');
    ELSIF schema = 'pg_temp' THEN
        RETURN name;
    ELSIF cardinality(parts) > 2 OR to_regnamespace(quote_ident(schema)) IS NULL THEN
        PERFORM sto._refuse('ST006', format('there is no schema to create %s in', target),
            'Write table or schema.table, with a schema that exists.');
    ELSIF NOT has_schema_privilege(schema, 'CREATE') THEN
        PERFORM sto._refuse('42501', format('permission denied to create a table in schema %I', schema),
            format('Name another schema, such as pg_temp, or ask for: GRANT CREATE ON SCHEMA %I TO %I', schema, current_user));
    END IF;
    RETURN name;
END $$;

-- Gives {name, create, copy, insert, takes_copy}: `create` makes a missing table, and the next two begin a load.
CREATE OR REPLACE FUNCTION sto._target(plan jsonb, target text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    output jsonb := plan->'request'->'output';
    relation regclass := sto._relation(plan->>'search_path', target);
    existing jsonb := CASE WHEN relation IS NULL THEN output ELSE sto._table_columns(relation) END;
    name text;
    columns text[] := '{}';
    takes_copy boolean := true;
    col jsonb;
    matched jsonb;
    inserting text;
BEGIN
    IF relation IS NULL THEN
        name := sto._new_table(plan->>'search_path', target, output);
    ELSE
        -- COPY ignores rules and refuses row-level security.
        SELECT format('%s.%I', relnamespace::regnamespace, relname), relkind IN ('r', 'p') AND NOT (relhasrules OR relrowsecurity)
        INTO name, takes_copy FROM pg_class WHERE oid = relation;
    END IF;
    FOR col IN SELECT jsonb_array_elements(output) LOOP
        matched := existing->cardinality(columns);
        IF matched->'name' IS DISTINCT FROM col->'name' THEN
            matched := existing->(sto._position(col->>'name', existing) - 1);
        END IF;
        IF matched IS NULL THEN
            PERFORM sto._refuse('ST006', format('%s has no column %I', target, col->>'name'),
                format('Rows are appended by column name, and it has: %s.', sto._column_list(existing)));
        END IF;
        columns := columns || quote_ident(matched->>'name');
        takes_copy := takes_copy AND matched->'type' = col->'type';
    END LOOP;
    inserting := format('INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE ', name, array_to_string(columns, ', '));
    IF relation IS NOT NULL THEN
        BEGIN
            -- EXPLAIN checks types and rights, and fires no trigger.
            PERFORM sto._execute(plan->>'search_path', 'EXPLAIN ' || inserting || sto._parse_query(plan));
        EXCEPTION
            WHEN insufficient_privilege THEN RAISE;
            WHEN syntax_error_or_access_rule_violation OR object_not_in_prerequisite_state THEN
                PERFORM sto._refuse('ST006', format('the output cannot go into %s: %s', target, SQLERRM),
                    'Declare the table''s own types in returns, leave returns out, or name another table.');
        END;
    END IF;
    RETURN jsonb_build_object('name', name, 'takes_copy', takes_copy, 'insert', inserting,
        'copy', format('COPY %s (%s) FROM', name, array_to_string(columns, ', ')),
        'create', CASE WHEN relation IS NULL THEN format('CREATE TABLE %s (%s)', name, sto._column_list(output)) END);
END $$;

CREATE OR REPLACE FUNCTION sto._loads_by_copy(target jsonb) RETURNS boolean
LANGUAGE sql STABLE
RETURN (target->'takes_copy')::boolean AND sto._may_run_programs(sto._current_role());

CREATE OR REPLACE FUNCTION sto._load(plan jsonb, run uuid, target jsonb) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    IF sto._loads_by_copy(target) THEN
        statement := concat(target->>'create' || '; ',
            format('%s PROGRAM %L %s', target->>'copy', sto._relay(sto._ticket(), run, 'stream'), plan->>'copy_options'));
    ELSIF target->>'create' IS NOT NULL THEN
        statement := format('CREATE TABLE %s AS %s', target->>'name', sto._rows_query(plan, run));
    ELSE
        statement := (target->>'insert') || sto._rows_query(plan, run);
    END IF;
    RETURN sto._execute(plan->>'search_path', statement);
END $$;
