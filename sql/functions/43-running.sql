-- Server placement: a run from the caller's side.

CREATE OR REPLACE FUNCTION sto._begin(plan jsonb, files sto.shipped_file[]) RETURNS uuid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    run uuid := gen_random_uuid();
BEGIN
    PERFORM sto._open_run(sto._ticket(), run, plan->'request', files);
    RETURN run;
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
    SELECT sto._read_output(sto._ticket(), %1$L, start, stop) FROM spans $query$, run));

CREATE OR REPLACE FUNCTION sto._finish(run uuid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reply jsonb := sto._close_run(sto._ticket(), run);
    warning jsonb := reply->'warning';
BEGIN
    PERFORM set_config('sto.last_run', run::text, false), set_config('sto.last_skipped', reply->>'skipped', false);
    IF warning <> 'null' THEN
        RAISE WARNING USING ERRCODE = warning->>'sqlstate', MESSAGE = warning->>'message',
            DETAIL = warning->>'detail', HINT = warning->>'hint';
    END IF;
END $$;

-- Ends a run whose call has raised an error. Raises a better one if there is one: COPY knows only
-- that a program failed.
CREATE OR REPLACE FUNCTION sto._fail(plan jsonb, run uuid, code text, message text, datatype text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reply jsonb;
    bad_value jsonb;
    start bigint := 0;
    stop bigint;
BEGIN
    BEGIN
        reply := sto._ask(sto._ticket(), run, 'abort', jsonb_build_object('sqlstate', code, 'message', message));
    EXCEPTION WHEN OTHERS THEN
        PERFORM sto._close_run(sto._ticket(), run);
        IF code = '57014' THEN
            RETURN;
        END IF;
        RAISE USING ERRCODE = 'ST501', MESSAGE = 'the engine could not start, or was stopped in mid-run',
            DETAIL = format(E'%s\nRun id: %s', SQLERRM, run),
            HINT = 'Try again. If it fails again, stoperator doctor finds the cause.';
    END;
    IF reply->'failure' = 'null' AND sto._may_be_bad_value(code, datatype) THEN
        FOR stop IN SELECT jsonb_array_elements(reply->'cuts')::bigint LOOP
            bad_value := sto._find_bad_value(plan, sto._read_output(sto._ticket(), run, start, stop));
            IF bad_value IS NOT NULL THEN
                reply := sto._ask(sto._ticket(), run, 'abort', bad_value || jsonb_build_object('start', start));
                EXIT;
            END IF;
            start := stop;
        END LOOP;
    END IF;
    PERFORM sto._close_run(sto._ticket(), run);
    IF reply->'failure' <> 'null' THEN
        RAISE USING ERRCODE = reply->'failure'->>'sqlstate', MESSAGE = reply->'failure'->>'message',
            DETAIL = reply->'failure'->>'detail', HINT = reply->'failure'->>'hint';
    END IF;
END $$;
