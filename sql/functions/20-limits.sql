-- The administrator's limits.

-- A NULL default is a share of the machine, which only the engine knows.
CREATE OR REPLACE VIEW sto.limits AS
SELECT name, coalesce(value, default_value) AS value, unit, description
FROM (VALUES
    ('timeout', 86400, 'seconds', 'how long a run may take'),
    ('memory', NULL, 'bytes', 'resident memory of an instance''s processes'),
    ('processes', 512, 'count', 'processes and threads of an instance'),
    ('scratch', NULL, 'bytes', 'files that an instance writes'),
    ('spool', NULL, 'bytes', 'disk space for a run''s input and output'),
    ('line', 256 * 1024 * 1024, 'bytes', 'one line, to or from the script'),
    ('stderr', 1024 * 1024, 'bytes', 'stderr kept for an instance, half from each end'),
    ('file', 512 * 1024 * 1024, 'bytes', 'one installed or shipped file'),
    ('shipped', 4::bigint * 1024 * 1024 * 1024, 'bytes', 'shipped files that are cached for one role'),
    ('project', 8::bigint * 1024 * 1024 * 1024, 'bytes', 'a job''s project folder'),
    ('amps', 1024, 'count', 'AMPs of a run'),
    ('total_amps', NULL, 'count', 'AMPs that work at once, in all the server''s runs'),
    ('total_memory', NULL, 'bytes', 'resident memory of the scripts of all the server''s runs'),
    ('runs_per_role', NULL, 'count', 'a role''s runs that have scripts at work on the server'),
    ('queue_timeout', 3600, 'seconds', 'how long a run may wait for its turn under those three limits'),
    ('retention', 30 * 86400, 'seconds', 'how long the run log keeps a run'),
    ('run_log', 1024 * 1024 * 1024, 'bytes', 'the run log''s files, and likewise its tables; one run may take a quarter')
) AS known(name, default_value, unit, description)
LEFT JOIN sto._limits USING (name);

COMMENT ON VIEW sto.limits IS 'The limits in force, which sto.set_limit changes';
COMMENT ON COLUMN sto.limits.value IS 'NULL is a default that the engine works out from its machine';

CREATE OR REPLACE FUNCTION sto._limit_value(limit_name text, written text) RETURNS numeric
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    limit_unit text := (SELECT unit FROM sto.limits WHERE name = limit_name);
    amount numeric;
BEGIN
    IF limit_unit IS NULL THEN
        PERFORM sto._refuse('ST001', format('there is no limit named %L', limit_name), 'sto.limits lists them.');
    END IF;
    BEGIN
        amount := CASE limit_unit
            WHEN 'bytes' THEN pg_size_bytes(regexp_replace(written, '([kmgt])(ib)? *$', $re$\1B$re$, 'i'))
            WHEN 'seconds' THEN extract(epoch FROM written::interval)
            ELSE written::int END;
    EXCEPTION WHEN data_exception THEN
        amount := 0;
    END;
    IF amount <= 0 THEN
        PERFORM sto._refuse('ST001', format('the %s limit cannot be %L', limit_name, written),
            'Give a positive ' || CASE limit_unit
                WHEN 'bytes' THEN 'size, such as ''512MB''.'
                WHEN 'seconds' THEN 'number of seconds, or an interval such as ''2 hours''.'
                ELSE 'whole number.' END);
    END IF;
    RETURN amount;
END $$;

CREATE OR REPLACE FUNCTION sto._set_limit(ticket text, limit_name text, written text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    amount numeric;
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin');
    amount := sto._limit_value(limit_name, written);
    DELETE FROM sto._limits WHERE name = limit_name;
    INSERT INTO sto._limits SELECT limit_name, amount WHERE amount IS NOT NULL;
END $$;

-- NULL restores the default.
CREATE OR REPLACE FUNCTION sto.set_limit(name text, value text) RETURNS void
LANGUAGE sql AS 'SELECT sto._set_limit(sto._ticket(), name, value)';
