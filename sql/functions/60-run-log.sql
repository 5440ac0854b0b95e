-- Reading the run log.
--
-- A record must outlive its transaction's rollback, and be written where no table can be, as on a standby. So the
-- server's engine writes files, which placement/server/run_log.py lays out, and other engines write tables over a
-- second connection. Both stores hold the same three things, which engine/records.py makes:
--   an index, from which a query picks its runs before it reads any record;
--   a record for each run;
--   the run's instances in batches, whose summaries tell which are worth reading. Small batches are inside the record.
-- `logged_under` is the role in whose folder a run's files are, or NULL for a run in the tables.
--
-- A role sees its own runs, and those of the roles whose rights it has. Of the rest, sto_monitor sees no texts.

CREATE OR REPLACE FUNCTION sto._log_folder() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN 'stoperator/runs/' || (SELECT oid FROM pg_database WHERE datname = current_database());
END $$;

-- By name, because a restore gives roles new ids.
CREATE OR REPLACE FUNCTION sto._sees_role(caller oid, role text) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_has_role(caller, coalesce(to_regrole(quote_ident(role)), 0)::oid, 'USAGE');

CREATE OR REPLACE FUNCTION sto._moment(microseconds bigint) RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN to_timestamp(microseconds::float8 / 1000000::float8);

-- NULL if the file is missing. The engine writes ASCII.
CREATE OR REPLACE FUNCTION sto._log_file(logged_under oid, name text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    path text := concat_ws('/', sto._log_folder(), logged_under, name);
BEGIN
    -- The margin is for a file that is replaced by a longer one meanwhile.
    RETURN convert_from(pg_read_binary_file(path, 0, (pg_stat_file(path, true)).size + 1048576, true), 'SQL_ASCII');
END $$;

CREATE OR REPLACE FUNCTION sto._has_left(backend int) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A transaction would keep seeing the backends that it saw first.
    PERFORM pg_stat_clear_snapshot();
    RETURN NOT pg_is_in_recovery() AND NOT EXISTS (SELECT FROM pg_stat_get_activity(backend));
END $$;

-- A run's whole record, whoever asks, and the role whose run it is. A live writer writes several times a second, so a
-- record that says "running" is corrected when its writer has gone.
CREATE OR REPLACE FUNCTION sto._stored_record(run uuid, logged_under oid, OUT record jsonb, OUT owner oid)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text := 'records/' || run;
    stored sto._run_records;
BEGIN
    IF logged_under IS NULL THEN
        SELECT * INTO stored FROM sto._run_records WHERE run_id = run;
        record := stored.record;
        owner := coalesce(to_regrole(quote_ident(stored.role)), 0)::oid;
        IF stored.state = 'running' AND (stored.updated_at < now() - interval '5 minutes'
            OR sto._has_left((record->>'backend_pid')::int)
            OR stored.updated_at < now() - interval '5 seconds' AND sto._has_left(stored.writer_pid))
        THEN
            record := record || jsonb_build_object('state', 'cancelled', 'ended_at', stored.updated_at, 'waiting_for', NULL,
                'error', format('the %s stopped reporting', CASE record->>'placement' WHEN 'worker' THEN 'worker' ELSE 'client' END));
        ELSIF stored.state = 'running' AND record->>'waiting_for' IS NOT NULL THEN
            record := record || '{"state": "waiting"}';
        END IF;
        RETURN;
    END IF;
    owner := logged_under;
    -- The file is empty until the first write.
    record := sto._parse_json(nullif(sto._log_file(logged_under, name), ''));
    IF record->>'state' = 'running' THEN
        stored.updated_at := (pg_stat_file(concat_ws('/', sto._log_folder(), logged_under, name), true)).modification;
        IF stored.updated_at < now() - interval '5 seconds' AND NOT sto._is_open(record->>'folder') THEN
            record := record || jsonb_build_object('state', 'failed', 'ended_at', stored.updated_at, 'waiting_for', NULL,
                'sqlstate', 'ST501', 'error', 'the engine was stopped in mid-run');
        ELSIF record->>'waiting_for' IS NOT NULL THEN
            record := record || '{"state": "waiting"}';
        END IF;
    END IF;
END $$;

-- What the caller may see of a run's record.
CREATE OR REPLACE FUNCTION sto._record(ticket text, run uuid, logged_under oid) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    stored record := sto._stored_record(run, logged_under);
BEGIN
    IF pg_has_role(caller, stored.owner, 'USAGE') THEN
        RETURN stored.record - 'batches';
    END IF;
    RETURN (
        SELECT jsonb_object_agg(key, value) FROM jsonb_each(stored.record)
        WHERE sto._sees_role(caller, 'sto_monitor') AND key IN (
            'state', 'role', 'backend_pid', 'placement', 'tags', 'started_at', 'ended_at', 'rows_in', 'rows_out', 'amps', 'amp_loads',
            'instances', 'instances_done', 'instances_failed', 'instances_retried', 'silent_instances', 'peak_memory',
            'exit_status', 'sqlstate', 'note', 'confined', 'environment', 'environment_lock', 'waiting_for', 'waited_seconds'));
END $$;

-- A run's files. A long list of installed ones is stored apart, for the runs that share it.
CREATE OR REPLACE FUNCTION sto._run_files(ticket text, run uuid, logged_under oid) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shown jsonb := sto._record(ticket, run, logged_under);
BEGIN
    IF shown->'file_list' IS NULL THEN
        RETURN shown->'files';
    ELSIF logged_under IS NULL THEN
        RETURN shown->'files' || sto._parse_json((
            SELECT files FROM sto._run_file_lists JOIN sto._run_records USING (role) WHERE run_id = run AND checksum = shown->>'file_list'));
    END IF;
    RETURN shown->'files' || sto._parse_json(sto._log_file(logged_under, 'files/' || (shown->>'file_list')));
END $$;

-- The roles' folders whose runs the caller sees.
CREATE OR REPLACE FUNCTION sto._log_folders(caller oid) RETURNS SETOF oid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp ROWS 10 AS $$
BEGIN
    IF (SELECT python IS NOT NULL FROM sto._installation) THEN
        RETURN QUERY
        SELECT role::oid FROM pg_ls_dir(sto._log_folder(), true, false) AS role
        WHERE pg_has_role(caller, role::oid, 'USAGE') OR sto._sees_role(caller, 'sto_monitor');
    END IF;
END $$;

-- The whole lines in the last bytes of a folder's index. They include every run that was closed after `complete_after`.
CREATE OR REPLACE FUNCTION sto._index_end(logged_under oid, bytes bigint, OUT lines text, OUT complete_after timestamptz)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    path text := concat_ws('/', sto._log_folder(), logged_under, 'index');
    size bigint := coalesce((pg_stat_file(path, true)).size, 0);
    start bigint := greatest(size - bytes, 0);
BEGIN
    lines := convert_from(pg_read_binary_file(path, start, size - start, true), 'SQL_ASCII');
    complete_after := '-infinity';
    IF start > 0 THEN
        lines := substr(lines, strpos(lines, E'\n') + 1);
        complete_after := coalesce(sto._moment(nullif(split_part(lines, E'\t', 7), '')::bigint), 'infinity');
    END IF;
END $$;

-- A moment after which no store has many more runs than this. A reader looks there first, since it mostly wants the latest.
CREATE OR REPLACE FUNCTION sto._recently(ticket text, runs bigint) RETURNS timestamptz
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN greatest('-infinity',
        (SELECT updated_at FROM sto._run_records ORDER BY 1 DESC OFFSET runs LIMIT 1),
        (SELECT started_at FROM sto._task_runs ORDER BY 1 DESC OFFSET runs LIMIT 1),
        (SELECT max(complete_after) FROM sto._log_folders(sto._caller(ticket)) AS folder, sto._index_end(folder, runs * 128)));
END $$;

-- The runs in the files whose ids lie between these two.
CREATE OR REPLACE FUNCTION sto._runs_in_files(ticket text, lowest uuid, highest uuid) RETURNS TABLE (logged_under oid, run_id uuid)
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    records text;
    low text COLLATE "C" := lowest;
    high text COLLATE "C" := highest;
BEGIN
    FOR logged_under IN SELECT sto._log_folders(sto._caller(ticket)) LOOP
        records := concat_ws('/', sto._log_folder(), logged_under, 'records');
        IF lowest = highest THEN
            RETURN QUERY SELECT logged_under, lowest WHERE (pg_stat_file(records || '/' || low, true)).size > 0;
        ELSE
            RETURN QUERY SELECT logged_under, name::uuid FROM pg_ls_dir(records, true, false) AS name
            WHERE name BETWEEN low AND high AND length(name) = 36;
        END IF;
    END LOOP;
END $$;

-- The index of the files, as text, which is quicker to hand over than rows. The engine adds a run's line some time
-- after its end. Until then the line is made here from the record, and the one in the file is `superseded`.
CREATE OR REPLACE FUNCTION sto._index_lines(ticket text, after timestamptz)
RETURNS TABLE (logged_under oid, is_own boolean, lines text, superseded uuid[])
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET work_mem = '64MB' ROWS 10 AS $$
DECLARE
    caller oid := sto._caller(ticket);
    bytes bigint;
    stored record;
    open_runs uuid[];
BEGIN
    FOR logged_under IN SELECT sto._log_folders(caller) LOOP
        is_own := pg_has_role(caller, logged_under, 'USAGE');
        open_runs := ARRAY(SELECT right(pg_ls_dir(concat_ws('/', sto._log_folder(), logged_under, 'open'), true, false), 36));
        superseded := '{}';
        SELECT string_agg(format(E'%s\t%s\t%s\t%s\t%s\t%s\t0\t0\t%s\n', run,
            (extract(epoch FROM (record->>'started_at')::timestamptz) * 1000000)::bigint, record->>'state',
            record->'stderr_lines', record->'stderr_first', record->'stderr_last', record->'tags'), '')
        INTO lines FROM unnest(open_runs) AS run, sto._stored_record(run, logged_under) WHERE record IS NOT NULL;
        IF lines <> '' THEN
            RETURN NEXT;
        END IF;
        superseded := open_runs;
        bytes := CASE WHEN isfinite(after) THEN 1 << 18 ELSE 1 << 29 END;
        LOOP
            stored := sto._index_end(logged_under, bytes);
            EXIT WHEN stored.complete_after <= after;
            bytes := bytes * 4;
        END LOOP;
        lines := stored.lines;
        IF lines <> '' THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE VIEW sto._table_index WITH (security_barrier) AS
SELECT run_id, started_at,
    CASE state WHEN 'running' THEN sto._record((SELECT sto._ticket()), run_id, NULL)->>'state' ELSE state END AS state,
    tags, CASE WHEN is_own THEN stderr_lines END AS stderr_lines, stderr_first, stderr_last, updated_at
FROM (
    SELECT *, role IN (SELECT rolname::text FROM pg_roles WHERE pg_has_role(oid, 'USAGE'))
        OR (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) AS is_own
    FROM sto._run_records) AS stored
WHERE is_own OR (SELECT pg_has_role(coalesce(to_regrole('sto_monitor'), 0)::oid, 'USAGE'));

-- At least the runs that had not ended by this moment. PostgreSQL inlines it, so a query parses only those fields of a line
-- that it uses. The last line of a text is empty, or still being written.
CREATE OR REPLACE FUNCTION sto._runs_after(moment timestamptz)
RETURNS TABLE (logged_under oid, run_id uuid, started_at timestamptz, state text, tags text[],
    stderr_lines bigint, stderr_first bigint, stderr_last bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT NULL::oid, run_id, started_at, state, tags, stderr_lines, stderr_first, stderr_last FROM sto._table_index WHERE updated_at > moment
    UNION ALL
    SELECT logged_under, split_part(line, E'\t', 1)::uuid, sto._moment(split_part(line, E'\t', 2)::bigint), split_part(line, E'\t', 3),
        -- The tags are JSON. Without escapes, what is between its brackets is also the inside of an array.
        CASE WHEN line LIKE E'%\t[]' THEN '{}'
            WHEN strpos(line, E'\\') = 0 THEN ('{' || rtrim(ltrim(split_part(line, E'\t', 9), '['), ']') || '}')::text[]
            ELSE ARRAY(SELECT jsonb_array_elements_text(sto._parse_json(split_part(line, E'\t', 9)))) END,
        CASE WHEN is_own THEN split_part(line, E'\t', 4)::bigint END, split_part(line, E'\t', 5)::bigint, split_part(line, E'\t', 6)::bigint
    FROM (
        SELECT logged_under, is_own, unnest(trim_array(string_to_array(lines, E'\n'), 1)) AS line, superseded
        FROM sto._index_lines(sto._ticket(), moment)
    ) AS listed
    WHERE superseded = '{}' OR split_part(line, E'\t', 1)::uuid <> ALL (superseded);
END;

CREATE OR REPLACE VIEW sto._run_index AS SELECT * FROM sto._runs_after('-infinity');

CREATE OR REPLACE FUNCTION sto._runs_between(lowest uuid, highest uuid) RETURNS TABLE (logged_under oid, run_id uuid)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT NULL::oid, run_id FROM sto._table_index WHERE run_id BETWEEN lowest AND highest
    UNION ALL
    SELECT * FROM sto._runs_in_files(sto._ticket(), lowest, highest);
END;

-- The inner ORDER BY lets a query for the latest runs stop after their records. The DISTINCT lets PostgreSQL leave out
-- the records altogether, if a query needs only what the index has.
CREATE OR REPLACE VIEW sto.runs AS
SELECT run_id, state, role, backend_pid, placement, command, source, tags, started_at, ended_at, rows_in, rows_out,
    amps, instances, instances_done, instances_failed, silent_instances, peak_memory, exit_status, stderr, sqlstate, error, note,
    confined, unconfined_reason, CASE WHEN file_list IS NULL THEN files ELSE sto._run_files((SELECT sto._ticket()), run_id, logged_under) END AS files,
    options, settings, environment, environment_lock, instances_retried, stdout, waiting_for, waited_seconds
FROM (SELECT * FROM sto._run_index ORDER BY started_at DESC) AS entry
LEFT JOIN LATERAL (
    SELECT DISTINCT ON (1) entry.run_id AS record_of, run.*
    FROM jsonb_to_record(sto._record((SELECT sto._ticket()), entry.run_id, entry.logged_under)) AS run(
        role text, backend_pid int, placement text, command text, source text, ended_at timestamptz, rows_in bigint, rows_out bigint,
        amps int, instances bigint, instances_done bigint, instances_failed bigint, silent_instances bigint,
        peak_memory bigint, exit_status int, stderr text, sqlstate text, error text, note text,
        confined boolean, unconfined_reason text, files jsonb, file_list text, options jsonb, settings jsonb,
        environment text, environment_lock text, instances_retried bigint, stdout text, waiting_for text, waited_seconds float8)
) AS record ON record_of = run_id;

COMMENT ON VIEW sto.runs IS 'The run log: a row for each run of a script or a function';
COMMENT ON COLUMN sto.runs.state IS 'waiting, running, succeeded, partial (some instances were skipped), failed or cancelled. It says nothing of a commit';
COMMENT ON COLUMN sto.runs.backend_pid IS 'Of the caller''s session';
COMMENT ON COLUMN sto.runs.placement IS 'Where the engine was';
COMMENT ON COLUMN sto.runs.instances IS 'NULL until the source has been read to its end';
COMMENT ON COLUMN sto.runs.instances_done IS 'Those that have ended, in whatever state';
COMMENT ON COLUMN sto.runs.silent_instances IS 'Those that read rows and wrote none';
COMMENT ON COLUMN sto.runs.peak_memory IS 'In bytes, of the largest instance. NULL if none was measured';
COMMENT ON COLUMN sto.runs.exit_status IS 'Of the first instance that failed, else of the latest';
COMMENT ON COLUMN sto.runs.stderr IS 'Its end, from the first instance that failed, else from the latest that wrote any';
COMMENT ON COLUMN sto.runs.note IS 'A remark on silent instances, or on what the log had no room for';
COMMENT ON COLUMN sto.runs.confined IS 'Whether the scripts were kept from the rest of their machine';
COMMENT ON COLUMN sto.runs.files IS 'The name, schema and SHA-256 of each file that the script could see';
COMMENT ON COLUMN sto.runs.options IS 'The call''s keys, columns and wire format';
COMMENT ON COLUMN sto.runs.settings IS 'The caller''s search_path, TimeZone and DateStyle';
COMMENT ON COLUMN sto.runs.environment_lock IS 'The lock that the environment had then';
COMMENT ON COLUMN sto.runs.instances_retried IS 'How often an instance was sent again because its Dask worker was lost';
COMMENT ON COLUMN sto.runs.stdout IS 'The end of what a script task printed';
COMMENT ON COLUMN sto.runs.waiting_for IS 'The limit that a waiting run has no room under';
COMMENT ON COLUMN sto.runs.waited_seconds IS 'The time that it has spent in the state waiting';

-- The summaries of a run's batches. A batch keeps its number when it leaves the record, and is stored before that.
CREATE OR REPLACE FUNCTION sto._batches(ticket text, run uuid, logged_under oid)
RETURNS TABLE (batch int, state text, has_stderr boolean, count bigint, longest bigint, first_end bigint,
    stderr_lines bigint, stderr_first bigint, stderr_last bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 2 AS $$
DECLARE
    caller oid := sto._caller(ticket);
    stored record := sto._stored_record(run, logged_under);
    summaries jsonb[];
BEGIN
    IF NOT pg_has_role(caller, stored.owner, 'USAGE') AND NOT sto._sees_role(caller, 'sto_monitor') THEN
        RETURN;
    ELSIF logged_under IS NULL THEN
        summaries := ARRAY(SELECT summary FROM sto._instance_records WHERE run_id = run);
    ELSIF stored.record->'has_full_batches' THEN
        summaries := ARRAY(
            SELECT line::jsonb FROM string_to_table(sto._log_file(logged_under, format('batches/%s/index', run)), E'\n') AS line
            WHERE line LIKE '%}');
    END IF;
    RETURN QUERY
    SELECT DISTINCT ON (1) fields.*
    FROM jsonb_to_recordset(coalesce(stored.record->'batches', '[]') || coalesce(to_jsonb(summaries), '[]')) AS fields(
        batch int, state text, has_stderr boolean, count bigint, longest bigint, first_end bigint,
        stderr_lines bigint, stderr_first bigint, stderr_last bigint)
    ORDER BY 1, fields.count DESC;
END $$;

CREATE OR REPLACE FUNCTION sto._batch_instances(ticket text, run uuid, logged_under oid, number int)
RETURNS TABLE (instance bigint, amp int, key text, key_values text[], started_at timestamptz, ended_at timestamptz,
    rows_in bigint, rows_out bigint, peak_memory bigint, exit_status int, stderr text, error text, start text,
    host text, worker text, stdout text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 10 AS $$
DECLARE
    caller oid := sto._caller(ticket);
    stored record := sto._stored_record(run, logged_under);
    is_own boolean := pg_has_role(caller, stored.owner, 'USAGE');
    listed text := jsonb_path_query_first(stored.record, '$.batches[*] ? (@.batch == $n).instances', jsonb_build_object('n', number)) #>> '{}';
    parsed jsonb;
BEGIN
    IF NOT is_own AND NOT sto._sees_role(caller, 'sto_monitor') THEN
        RETURN;
    ELSIF listed IS NULL AND logged_under IS NULL THEN
        listed := (SELECT instances FROM sto._instance_records WHERE run_id = run AND batch = number);
    ELSIF listed IS NULL THEN
        listed := sto._log_file(logged_under, format('batches/%s/%s', run, number));
    END IF;
    BEGIN
        parsed := sto._parse_json(listed);
        RETURN QUERY
        SELECT (field->>0)::bigint, (field->>1)::int, array_to_string(keys, ', ', 'NULL'), keys,
            sto._moment((field->>3)::bigint), sto._moment((field->>4)::bigint),
            (field->>5)::bigint, (field->>6)::bigint, (field->>7)::bigint, (field->>8)::int,
            CASE WHEN is_own THEN field->>9 END, CASE WHEN is_own THEN field->>10 END,
            field->>11, field->>12, field->>13, CASE WHEN is_own THEN field->>14 END
        FROM (
            SELECT field, CASE WHEN is_own AND field->>2 IS NOT NULL THEN ARRAY(SELECT jsonb_array_elements_text(field->2)) END AS keys
            FROM jsonb_array_elements(parsed) AS field OFFSET 0) AS entry;
    EXCEPTION WHEN data_exception THEN
        -- A client can store anything, and that must not keep others from reading the log.
        RAISE WARNING 'batch % of the instances of run % is damaged, and is left out', number, run;
    END;
END $$;

-- The state is the batch's, so a query for the failed instances reads no others.
CREATE OR REPLACE VIEW sto.instances AS
SELECT run_id, instance, amp, key, key_values, summary.state, listed.started_at, ended_at, rows_in, rows_out, peak_memory, exit_status,
    stderr, error, start, host, worker, stdout
FROM sto._run_index,
    sto._batches((SELECT sto._ticket()), run_id, logged_under) AS summary,
    sto._batch_instances((SELECT sto._ticket()), run_id, logged_under, batch) AS listed;

COMMENT ON VIEW sto.instances IS 'A row for each instance of a run, once that instance has ended';
COMMENT ON COLUMN sto.instances.key IS 'The partition''s key as text';
COMMENT ON COLUMN sto.instances.key_values IS 'The same as an array, which keeps NULL apart';
COMMENT ON COLUMN sto.instances.state IS 'succeeded, failed, or stopped because the run ended first';
COMMENT ON COLUMN sto.instances.peak_memory IS 'In bytes';
COMMENT ON COLUMN sto.instances.start IS 'cold, warm or reuse';
COMMENT ON COLUMN sto.instances.worker IS 'The address of its Dask worker';
COMMENT ON COLUMN sto.instances.stdout IS 'What a script task printed';

-- The last lines that the caller's scripts, or those of one run, wrote to stderr, in the order in which their instances
-- started. Among the runs, and then among their batches, it finds a moment after which enough lines were written,
-- and passes over whatever lies wholly before that moment.
CREATE OR REPLACE FUNCTION sto._log_tail(run uuid, wanted bigint)
RETURNS TABLE (started_at timestamptz, run_id uuid, instance bigint, amp int, line text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH recently AS MATERIALIZED (
        SELECT sto._recently(sto._ticket(), wanted + 1000) AS moment
    ), recent AS (
        SELECT entry.*, moment FROM recently, sto._runs_after(moment) AS entry WHERE run IS NULL AND stderr_lines > 0
    ), choice AS (
        SELECT run IS NULL AND (SELECT coalesce(sum(stderr_lines), 0) FROM recent WHERE sto._moment(stderr_first) > moment) < wanted AS needs_older
    ), runs AS (
        SELECT run_id, logged_under, stderr_lines, stderr_first, stderr_last FROM recent WHERE NOT (TABLE choice)
        UNION ALL
        SELECT run_id, logged_under, stderr_lines, stderr_first, stderr_last FROM sto._run_index WHERE (TABLE choice) AND stderr_lines > 0
        UNION ALL
        -- Its batches alone tell which to read.
        SELECT run_id, logged_under, 1, 0, 0 FROM sto._runs_between(run, run)
        ORDER BY stderr_last DESC LIMIT wanted
    ), batches AS (
        SELECT run_id, logged_under, summary.*
        FROM runs, sto._batches((SELECT sto._ticket()), run_id, logged_under) AS summary
        WHERE summary.stderr_lines > 0 AND runs.stderr_last >= (
            SELECT coalesce(max(stderr_first), 0)
            FROM (SELECT stderr_first, sum(stderr_lines) OVER (ORDER BY stderr_first DESC) AS since FROM runs) AS counted WHERE since >= wanted)
    ), tail AS (
        SELECT started_at, run_id, instance, amp, line, number
        FROM batches, sto._batch_instances((SELECT sto._ticket()), run_id, logged_under, batch),
            string_to_table(rtrim(stderr, E'\n'), E'\n') WITH ORDINALITY AS lines(line, number)
        WHERE stderr_last >= (
            SELECT coalesce(max(stderr_first), 0)
            FROM (SELECT stderr_first, sum(stderr_lines) OVER (ORDER BY stderr_first DESC) AS since FROM batches) AS counted WHERE since >= wanted)
        ORDER BY started_at DESC, run_id DESC, instance DESC, number DESC LIMIT wanted
    )
    SELECT started_at, run_id, instance, amp, line FROM tail ORDER BY started_at, run_id, instance, number
$$;

-- The record of the run that a backend is in, on the server or on a worker.
CREATE OR REPLACE FUNCTION sto._progress(ticket text, backend int)
RETURNS TABLE (rows_in bigint, rows_out bigint, instances_done bigint, instances bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    records jsonb[];
BEGIN
    IF sto._has_mailbox() THEN
        records := ARRAY(
            SELECT sto._record(ticket, run_id, NULL) FROM sto._run_records
            WHERE updated_at > now() - interval '5 seconds' AND state = 'running' AND record->>'backend_pid' = backend::text);
    ELSE
        records := ARRAY(
            SELECT sto._record(ticket, split_part(folder, '_', 3)::uuid, split_part(folder, '_', 2)::oid)
            FROM pg_ls_dir('pgsql_tmp_stoperator/runs', true, false) AS folder WHERE split_part(folder, '_', 1) = backend::text);
    END IF;
    RETURN QUERY
    SELECT progress.* FROM unnest(records) AS record,
        jsonb_to_record(record) AS progress(rows_in bigint, rows_out bigint, instances_done bigint, instances bigint)
    WHERE record IS NOT NULL ORDER BY record->>'started_at' LIMIT 1;
END $$;
