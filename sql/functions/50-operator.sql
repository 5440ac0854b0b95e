-- The operator's three forms. They keep the caller's search_path, so every name in them is qualified.
--
-- install writes the options of stoperator/options.py in place of the two words that start with a colon.
--
-- The two that return rows are STABLE, so that they read the source in the calling statement's snapshot. They cannot
-- share a body, because RETURN QUERY and its handlers must be in the function whose result they fill.
--
-- A run needs two handlers. A cancel first shows as the relay's failure, and stays pending. PERFORM 1 makes PostgreSQL
-- raise it in the inner handler, so that the outer one sees a cancel and can clean up undisturbed.
--
-- jit is off because the planner overrates the query that parses the output, and would spend seconds compiling a wide one.

CREATE OR REPLACE FUNCTION sto._refuse_shape(plan jsonb, detail text) RETURNS void
LANGUAGE sql
RETURN sto._refuse('ST005', 'the columns that the caller expects differ from returns: ' || detail,
    format('The two lists must have the same types, and returns has (%s). sto.script_as, sto.script_into and sto.create_operator state them once.',
        sto._column_list(plan->'request'->'output')));

CREATE OR REPLACE FUNCTION sto._check_shape(plan jsonb, shape regtype) RETURNS void
LANGUAGE sql
RETURN sto._check_positions(plan->'request'->'output', 'returns',
    sto._table_columns((SELECT typrelid FROM pg_type WHERE oid = shape)), shape::text,
    'The script must print the type''s columns in their order. Leave returns out.');

CREATE OR REPLACE FUNCTION sto.script(
    source text, command text DEFAULT NULL, returns text DEFAULT NULL, :OPTION_PARAMETERS,
    files sto.shipped_file[] DEFAULT NULL
) RETURNS SETOF record
LANGUAGE plpgsql STABLE SET jit = off AS $$
DECLARE
    plan pg_catalog.jsonb := sto._plan(pg_catalog.current_setting('search_path'), source, command, returns, :OPTION_NAMES);
    run pg_catalog.uuid := pg_catalog.gen_random_uuid();
    datatype pg_catalog.text;
    detail pg_catalog.text;
BEGIN
    BEGIN
        RETURN QUERY EXECUTE sto._parse_query(plan);
    EXCEPTION WHEN datatype_mismatch THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
        PERFORM sto._refuse_shape(plan, detail);
    END;
    BEGIN
        BEGIN
            PERFORM sto._begin(plan, run, files, by_copy => false, in_snapshot => true);
            RETURN QUERY EXECUTE sto._rows_query(plan, run);
            PERFORM sto._finish(run);
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            PERFORM 1;
            RAISE;
        END;
    EXCEPTION WHEN OTHERS OR query_canceled OR assert_failure THEN
        GET STACKED DIAGNOSTICS datatype = PG_DATATYPE_NAME;
        PERFORM sto._fail(plan, run, SQLSTATE, SQLERRM, datatype);
        RAISE;
    END;
END $$;

CREATE OR REPLACE FUNCTION sto.script_as(
    shape anyelement, source text, command text DEFAULT NULL, returns text DEFAULT NULL, :OPTION_PARAMETERS,
    files sto.shipped_file[] DEFAULT NULL
) RETURNS SETOF anyelement
LANGUAGE plpgsql STABLE SET jit = off AS $$
DECLARE
    plan pg_catalog.jsonb := sto._plan(pg_catalog.current_setting('search_path'), source, command,
        coalesce(returns, sto._default_returns(pg_catalog.pg_typeof(shape), true)), :OPTION_NAMES);
    run pg_catalog.uuid := pg_catalog.gen_random_uuid();
    datatype pg_catalog.text;
    detail pg_catalog.text;
BEGIN
    IF returns IS NOT NULL THEN
        PERFORM sto._check_shape(plan, pg_catalog.pg_typeof(shape));
    END IF;
    BEGIN
        RETURN QUERY EXECUTE sto._parse_query(plan);
    EXCEPTION WHEN datatype_mismatch THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
        PERFORM sto._refuse_shape(plan, detail);
    END;
    BEGIN
        BEGIN
            PERFORM sto._begin(plan, run, files, by_copy => false, in_snapshot => true);
            RETURN QUERY EXECUTE sto._rows_query(plan, run);
            PERFORM sto._finish(run);
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            PERFORM 1;
            RAISE;
        END;
    EXCEPTION WHEN OTHERS OR query_canceled OR assert_failure THEN
        GET STACKED DIAGNOSTICS datatype = PG_DATATYPE_NAME;
        PERFORM sto._fail(plan, run, SQLSTATE, SQLERRM, datatype);
        RAISE;
    END;
END $$;

CREATE OR REPLACE FUNCTION sto.script_into(
    target text, source text, command text DEFAULT NULL, returns text DEFAULT NULL, :OPTION_PARAMETERS,
    files sto.shipped_file[] DEFAULT NULL
) RETURNS bigint
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    plan pg_catalog.jsonb := sto._plan(pg_catalog.current_setting('search_path'), source, command,
        coalesce(returns, sto._target_returns(pg_catalog.current_setting('search_path'), target, source)), :OPTION_NAMES);
BEGIN
    RETURN sto._step(plan, pg_catalog.gen_random_uuid(), 'all', target, files) OPERATOR(pg_catalog.->) 'rows';
END $$;

-- The steps of script_into: begin; columns, if a function's results decide them; load; and finish. A client that prepares
-- the target once the source has been read takes them one by one. One that exports over further connections takes open
-- and doubts in place of begin. A step that fails ends the run.
-- The answer has `columns`, `rows`, or what sto._finish gives.
CREATE OR REPLACE FUNCTION sto._step(
    plan jsonb, run uuid, step text, target_name text DEFAULT NULL, files sto.shipped_file[] DEFAULT NULL
) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    target jsonb;
    by_copy boolean;
    answer jsonb := '{}';
    datatype text;
BEGIN
    BEGIN
        IF step IN ('all', 'load') THEN
            target := sto._target(plan, target_name);
        END IF;
        by_copy := sto._expects_copy(plan, target);
        IF step IN ('all', 'begin') THEN
            PERFORM sto._begin(plan, run, files, by_copy, in_snapshot => false);
        ELSIF step = 'open' THEN
            PERFORM sto._open_run(sto._ticket(), run, plan->'request' || jsonb_build_object('by_copy', by_copy, 'has_parts', true), files);
        ELSIF step = 'doubts' THEN
            PERFORM sto._settle_doubts(plan, run);
        END IF;
        WHILE step = 'columns' AND answer->>'columns' IS NULL LOOP
            answer := jsonb_build_object('columns', sto._ask(sto._ticket(), run, 'columns')->'columns');
        END LOOP;
        IF step IN ('all', 'load') THEN
            answer := jsonb_build_object('rows', sto._load(plan, run, target, by_copy));
        END IF;
        IF step IN ('all', 'finish') THEN
            answer := answer || sto._finish(run);
        END IF;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        PERFORM 1;
        RAISE;
    END;
    RETURN answer;
EXCEPTION WHEN OTHERS OR query_canceled OR assert_failure THEN
    GET STACKED DIAGNOSTICS datatype = PG_DATATYPE_NAME;
    PERFORM sto._fail(plan, run, SQLSTATE, SQLERRM, datatype);
    RAISE;
END $$;
