-- Server placement: the source's rows on their way to the engine.
--
-- A caller who may run programs copies its query straight to the relay. Any other fills a temporary
-- table, which a definer then copies. The definer owns that table, so the caller can hang no trigger,
-- check or policy on it. It is reused within a transaction, because a fresh one per call exhausts the
-- lock table. It goes at commit, because a pooler may then give the backend to another client.

CREATE OR REPLACE FUNCTION sto._stage(ticket text, types text[], depth int) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    stage text := 'pg_temp.sto_stage_' || left(encode(sha256(convert_to(concat(caller, types, depth), 'UTF8')), 'hex'), 32);
BEGIN
    IF (types <@ sto._plain_types()) IS NOT true THEN
        PERFORM sto._refuse('42501', 'only plain types can be staged', 'Call the functions in the manual.');
    ELSIF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the transaction is read-only';
    ELSIF to_regclass(stage) IS NULL THEN
        EXECUTE format('CREATE TABLE %s (%s, place bigint) USING heap ON COMMIT DROP; GRANT INSERT ON %1$s TO %3$s', stage,
            (SELECT string_agg(format('f%s %s', n, type), ', ') FROM unnest(types) WITH ORDINALITY AS listed(type, n)),
            caller::regrole);
    ELSIF (SELECT relowner FROM pg_class WHERE oid = stage::regclass) <> sto._current_role() THEN
        PERFORM sto._refuse('42501', format('%s is not stoperator''s own table', stage), 'Drop it.');
    END IF;
    RETURN stage;
END $$;

-- A heap puts a short row in an earlier page's gap, so where order matters each row has its place.
CREATE OR REPLACE FUNCTION sto._feed_staged(ticket text, run uuid, types text[], depth int, is_ordered boolean, null_text text, is_binary boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET DateStyle = 'ISO' SET IntervalStyle = 'postgres' SET extra_float_digits = 1 AS $$
DECLARE
    stage text := sto._stage(ticket, types, depth);
    fields text := (SELECT string_agg('f' || n, ', ') FROM generate_series(1, cardinality(types)) AS n);
    needs_sort boolean := false;
BEGIN
    -- Rows of much the same width stay in order, and finding that out costs far less than a sort.
    IF is_ordered THEN
        EXECUTE format('SELECT EXISTS (SELECT FROM (SELECT place, row_number() OVER () AS n FROM %s) AS rows WHERE place <> n)', stage)
        INTO needs_sort;
    END IF;
    EXECUTE format('COPY %s TO PROGRAM %L %s',
        format(CASE WHEN needs_sort THEN '(SELECT %2$s FROM %1$s ORDER BY place)' ELSE '%s (%s)' END, stage, fields),
        sto._relay(ticket, run, 'feed'), sto._copy_options(null_text, is_binary));
    -- TRUNCATE makes new files that stay until commit, which is too dear for many small calls.
    EXECUTE CASE WHEN pg_table_size(stage) > 262144 THEN 'TRUNCATE ' ELSE 'DELETE FROM ' END || stage;
END $$;

CREATE OR REPLACE FUNCTION sto._feed(plan jsonb, run uuid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    query text := plan->'export'->>'query';
    is_ordered boolean := plan->'export'->>'is_ordered';
    types text[];
    depth int;
    stage text;
BEGIN
    IF query IS NULL THEN
        RETURN;
    ELSIF sto._may_run_programs(sto._current_role()) THEN
        PERFORM sto._execute(plan->>'search_path', format('COPY (%s) TO PROGRAM %L %s',
            query, sto._relay(sto._ticket(), run, 'feed'), plan->'export'->>'copy_options'));
        RETURN;
    END IF;
    types := ARRAY(SELECT jsonb_array_elements_text(plan->'export'->'types'));
    -- A call inside the source needs a table of its own.
    depth := coalesce(nullif(current_setting('sto._depth', true), ''), '0');
    BEGIN
        stage := sto._stage(sto._ticket(), types, depth);
    EXCEPTION WHEN read_only_sql_transaction OR insufficient_privilege THEN
        PERFORM sto._refuse('ST503', 'this role''s rows go through a temporary table, which is refused here: ' || SQLERRM,
            'Call it in a read-write transaction and outside a materialized view, or use client placement.');
    WHEN too_many_columns THEN
        PERFORM sto._refuse('ST503', 'this role''s rows go through a temporary table, which has no room for so many columns',
            'Send at most 1,598 columns, or use client placement.');
    END;
    -- Staging may take hours, so the engine takes the run now: it refuses, times and logs it from the start.
    PERFORM sto._ask(sto._ticket(), run, 'open');
    PERFORM set_config('sto._depth', (depth + 1)::text, true);
    PERFORM sto._execute(plan->>'search_path', format('INSERT INTO %s SELECT *%s FROM (%s) AS exported',
        stage, CASE WHEN is_ordered THEN ', pg_catalog.row_number() OVER ()' END, query));
    PERFORM set_config('sto._depth', depth::text, true);
    PERFORM sto._feed_staged(sto._ticket(), run, types, depth, is_ordered, plan->>'null', (plan->'export'->'is_binary')::boolean);
END $$;
