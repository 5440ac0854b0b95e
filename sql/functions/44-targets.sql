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

CREATE OR REPLACE FUNCTION sto._target_returns(caller_path text, target text) RETURNS text
LANGUAGE sql
RETURN sto._default_returns((SELECT reltype FROM pg_class WHERE oid = sto._relation(caller_path, target)), false);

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
        name := sto._object_name(target, 'ST006');
    ELSE
        -- COPY ignores rules and refuses row-level security.
        SELECT format('%s.%I', relnamespace::regnamespace, relname), relkind IN ('r', 'p') AND NOT (relhasrules OR relrowsecurity)
        INTO name, takes_copy FROM pg_class WHERE oid = relation;
    END IF;
    FOR col IN SELECT jsonb_array_elements(output) LOOP
        matched := existing->(sto._position(col->>'name', existing) - 1);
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
            PERFORM sto._execute(plan->>'search_path', 'EXPLAIN ' || inserting || sto._parse_query(plan, 'SELECT NULL::pg_catalog.text'));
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

CREATE OR REPLACE FUNCTION sto._load(plan jsonb, run uuid, target jsonb) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    IF (target->'takes_copy')::boolean AND sto._may_run_programs(sto._current_role()) THEN
        statement := concat(target->>'create' || '; ',
            format('%s PROGRAM %L %s', target->>'copy', sto._relay(sto._ticket(), run, 'stream'), plan->>'copy_options'));
    ELSIF target->>'create' IS NOT NULL THEN
        statement := format('CREATE TABLE %s AS %s', target->>'name', sto._rows_query(plan, run));
    ELSE
        statement := (target->>'insert') || sto._rows_query(plan, run);
    END IF;
    RETURN sto._execute(plan->>'search_path', statement);
END $$;
