-- Server placement: a run from the caller's side.

CREATE OR REPLACE FUNCTION sto._begin(plan jsonb, run uuid, files sto.shipped_file[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._open_run(sto._ticket(), run, plan->'request', files);
    PERFORM sto._feed(plan, run);
END $$;

-- Where the chunk of output that begins at `start` ends, or NULL after the last. Waits for it.
CREATE OR REPLACE FUNCTION sto._chunk_end(run uuid, start bigint) RETURNS bigint
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reply jsonb := sto._ask(sto._ticket(), run, CASE start WHEN 0 THEN 'wait' END);
    stop bigint;
BEGIN
    LOOP
        stop := (SELECT min(cut::bigint) FROM jsonb_array_elements(reply->'cuts') AS cut WHERE cut::bigint > start);
        EXIT WHEN stop IS NOT NULL OR (reply->'done')::boolean;
        reply := sto._ask(sto._ticket(), run, 'wait');
    END LOOP;
    RETURN stop;
END $$;

-- The recursion is lazy, so rows are converted while the scripts still run.
CREATE OR REPLACE FUNCTION sto._rows_query(plan jsonb, run uuid) RETURNS text
LANGUAGE sql STABLE
RETURN sto._parse_query(plan, format($query$
    WITH RECURSIVE spans(start, stop) AS (
        SELECT 0::bigint, sto._chunk_end(%L, 0)
        UNION ALL
        SELECT stop, sto._chunk_end(%1$L, stop) FROM spans WHERE stop IS NOT NULL)
    SELECT sto._chunk_text(sto._read_output(sto._ticket(), %1$L, start, stop)) FROM spans $query$, run));

CREATE OR REPLACE FUNCTION sto._finish(run uuid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    reply jsonb := sto._close_run(sto._ticket(), run);
    warning jsonb := reply->'warning';
BEGIN
    IF reply IS NULL THEN
        PERFORM sto._refuse_lost_run(run, NULL);
    END IF;
    PERFORM set_config('sto.last_run', run::text, false);
    IF warning <> 'null' THEN
        RAISE WARNING USING ERRCODE = warning->>'sqlstate', MESSAGE = warning->>'message',
            DETAIL = warning->>'detail', HINT = warning->>'hint';
    END IF;
END $$;

-- Closes a run even if another cancel comes meanwhile, and then raises that cancel.
CREATE OR REPLACE FUNCTION sto._discard(run uuid) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    BEGIN
        RETURN sto._close_run(sto._ticket(), run);
    EXCEPTION WHEN OTHERS THEN
        PERFORM 1;
        RAISE;
    END;
EXCEPTION WHEN query_canceled THEN
    PERFORM sto._discard(run);
    RAISE;
END $$;

-- Stops and closes a run. Gives the engine's last reply, or NULL if no engine answers.
CREATE OR REPLACE FUNCTION sto._abort(plan jsonb, run uuid, error jsonb, datatype text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reply jsonb;
    bad_value jsonb;
    start bigint := 0;
    stop bigint;
BEGIN
    reply := sto._ask(sto._ticket(), run, 'abort', error);
    IF reply->'failure' = 'null' AND sto._may_be_bad_value(error->>'sqlstate', datatype) THEN
        FOR stop IN SELECT jsonb_array_elements(reply->'cuts')::bigint LOOP
            bad_value := sto._find_bad_value(plan, sto._read_output(sto._ticket(), run, start, stop));
            IF bad_value IS NOT NULL THEN
                PERFORM sto._ask(sto._ticket(), run, 'abort', error || bad_value || jsonb_build_object('start', start));
                EXIT;
            END IF;
            start := stop;
        END LOOP;
    END IF;
    RETURN sto._discard(run);
EXCEPTION WHEN OTHERS THEN
    PERFORM sto._discard(run);
    RETURN NULL;
END $$;

-- Ends a run whose call has raised an error. Raises a better one if there is one: COPY knows only
-- that a program failed.
CREATE OR REPLACE FUNCTION sto._fail(plan jsonb, run uuid, code text, message text, datatype text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reply jsonb;
BEGIN
    BEGIN
        reply := sto._abort(plan, run, jsonb_build_object('sqlstate', code, 'message', message), datatype);
    EXCEPTION WHEN query_canceled THEN
        PERFORM sto._discard(run);
        RAISE;
    END;
    -- A failed program, a broken pipe, a missing file.
    IF reply IS NULL AND code IN ('38000', 'XX000', '58P01') THEN
        PERFORM sto._refuse_lost_run(run, message);
    ELSIF reply->'failure' <> 'null' THEN
        RAISE USING ERRCODE = reply->'failure'->>'sqlstate', MESSAGE = reply->'failure'->>'message',
            DETAIL = reply->'failure'->>'detail', HINT = reply->'failure'->>'hint';
    END IF;
END $$;
