-- The run log. A record must outlive its transaction's rollback, so the server's engine writes files,
-- stoperator/runs/DATABASE/ROLE/RUN.json and RUN.instances, and other engines write a table over a
-- second connection. A role sees its own runs, and those of the roles whose rights it has.

CREATE OR REPLACE FUNCTION sto._log_folder() RETURNS text
LANGUAGE sql STABLE
RETURN 'stoperator/runs/' || (SELECT oid FROM pg_database WHERE datname = current_database());

CREATE OR REPLACE FUNCTION sto._visible_logs(caller oid) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT python IS NOT NULL FROM sto._installation) THEN
        RETURN QUERY
        SELECT sto._log_folder() || '/' || role_id || '/' FROM pg_ls_dir(sto._log_folder(), true, false) AS role_id
        WHERE pg_has_role(caller, role_id::oid, 'USAGE');
    END IF;
END $$;

-- By name, because a restore gives roles new ids.
CREATE OR REPLACE FUNCTION sto._sees_role(caller oid, role text) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_has_role(caller, coalesce(to_regrole(quote_ident(role)), 0)::oid, 'USAGE');

CREATE OR REPLACE FUNCTION sto._run_ids(ticket text) RETURNS TABLE (run_id uuid, role_id oid)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    folder text;
BEGIN
    FOR folder IN SELECT sto._visible_logs(caller) LOOP
        RETURN QUERY
        SELECT left(name, 36)::uuid, split_part(folder, '/', 4)::oid
        FROM pg_ls_dir(folder, true, false) AS name WHERE name LIKE '%.json';
    END LOOP;
    RETURN QUERY SELECT stored.run_id, NULL::oid FROM sto._run_records AS stored WHERE sto._sees_role(caller, role);
END $$;

CREATE OR REPLACE FUNCTION sto._has_left(backend int) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A transaction would keep seeing the backends that it saw first.
    PERFORM pg_stat_clear_snapshot();
    RETURN NOT pg_is_in_recovery() AND NOT EXISTS (SELECT FROM pg_stat_get_activity(backend));
END $$;

-- A run's own record, or those of its instances. `logged_under` is NULL for a run in the table.
CREATE OR REPLACE FUNCTION sto._records(ticket text, run uuid, logged_under oid, of_instances boolean) RETURNS SETOF jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    caller oid := sto._caller(ticket);
    path text;
    done bigint := 0;
    rest text := '';
    lines text[];
BEGIN
    IF logged_under IS NULL THEN
        RETURN QUERY
        SELECT CASE WHEN of_instances THEN instance.record
            WHEN stored.record->>'state' <> 'running' THEN stored.record
            -- A live client writes several times a second.
            WHEN updated_at < now() - interval '5 minutes' OR sto._has_left((stored.record->>'backend_pid')::int)
            THEN stored.record || jsonb_build_object('state', 'cancelled', 'ended_at', updated_at, 'error', 'the client stopped reporting')
            ELSE stored.record END
        FROM sto._run_records AS stored
        LEFT JOIN LATERAL (
            -- A row has a list of records, or one alone, which a lax path takes for a list.
            SELECT jsonb_path_query(batch.record, 'lax $[*]') AS record FROM sto._instance_records AS batch
            WHERE of_instances AND batch.run_id = run) AS instance ON true
        WHERE stored.run_id = run AND sto._sees_role(caller, role) AND (instance.record IS NOT NULL OR NOT of_instances);
    ELSIF pg_has_role(caller, logged_under, 'USAGE') THEN
        path := format('%s/%s/%s.%s', sto._log_folder(), logged_under, run, CASE WHEN of_instances THEN 'instances' ELSE 'json' END);
        -- In pieces, since the file may pass 1 GB. A line that is still being written stays in `rest`.
        LOOP
            lines := string_to_array(rest || convert_from(pg_read_binary_file(path, done, 16777216, true), 'SQL_ASCII'), E'\n');
            rest := lines[cardinality(lines)];
            RETURN QUERY SELECT sto._parse_json(line) FROM unnest(lines[:cardinality(lines) - 1]) AS line;
            done := done + 16777216;
            EXIT WHEN coalesce((pg_stat_file(path, true)).size, 0) <= done;
        END LOOP;
    END IF;
END $$;

CREATE OR REPLACE VIEW sto.runs AS
SELECT run_id, run.*
FROM sto._run_ids(sto._ticket()),
    sto._records(sto._ticket(), run_id, role_id, false) AS record,
    jsonb_to_record(record) AS run(
        state text, role text, backend_pid int, placement text, command text, source text, tags text[],
        started_at timestamptz, ended_at timestamptz, rows_in bigint, rows_out bigint,
        amps int, instances bigint, instances_done bigint, instances_failed bigint, silent_instances bigint,
        peak_memory bigint, exit_status int, stderr text, sqlstate text, error text, note text,
        confined boolean, unconfined_reason text, files jsonb, options jsonb, settings jsonb,
        environment text, environment_lock text, instances_retried bigint, stdout text);

CREATE OR REPLACE VIEW sto.instances AS
SELECT run_id, instance.*
FROM sto._run_ids(sto._ticket()),
    sto._records(sto._ticket(), run_id, role_id, true) AS record,
    jsonb_to_record(record) AS instance(
        instance bigint, amp int, key text, key_values text[], state text, started_at timestamptz, ended_at timestamptz,
        rows_in bigint, rows_out bigint, peak_memory bigint, exit_status int, stderr text, error text, start text,
        host text, worker text, stdout text);

-- The record of the run that a backend is in, without reading the whole log.
CREATE OR REPLACE FUNCTION sto._progress(ticket text, backend int)
RETURNS TABLE (rows_in bigint, rows_out bigint, instances_done bigint, instances bigint)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT progress.*
    FROM pg_ls_dir('pgsql_tmp_stoperator/runs', true, false) AS folder,
        sto._records(ticket, split_part(folder, '_', 3)::uuid, split_part(folder, '_', 2)::oid, false) AS record,
        jsonb_to_record(record) AS progress(rows_in bigint, rows_out bigint, instances_done bigint, instances bigint)
    WHERE split_part(folder, '_', 1) = backend::text
    ORDER BY record->>'started_at' LIMIT 1;
END;

CREATE OR REPLACE FUNCTION sto._write_records(ticket text, run uuid, run_record jsonb, instances jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller text := pg_get_userbyid(sto._caller(ticket));
BEGIN
    -- Through the views' own types, so that a forged record cannot make them fail for other readers.
    run_record := to_jsonb(jsonb_populate_record(NULL::sto.runs, run_record));
    INSERT INTO sto._run_records AS stored (run_id, role, record)
    VALUES (run, caller, run_record || jsonb_build_object('role', caller))
    ON CONFLICT (run_id) DO UPDATE SET record = excluded.record, updated_at = now() WHERE stored.role = caller;
    IF FOUND AND instances <> '[]' THEN
        PERFORM FROM jsonb_populate_recordset(NULL::sto.instances, instances);
        -- In one row, since a row for each would cost more than a small group's function does.
        INSERT INTO sto._instance_records VALUES (run, instances);
    END IF;
    DELETE FROM sto._run_records
    WHERE updated_at < now() - (SELECT value FROM sto.limits WHERE name = 'retention') * interval '1 second';
END $$;

-- For uninstall, which a superuser runs.
CREATE OR REPLACE FUNCTION sto._forget_runs() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('COPY (SELECT WHERE false) TO PROGRAM %L', concat_ws(' ', 'rm -rf', sto._log_folder(), sto._build_folder()));
END $$;
