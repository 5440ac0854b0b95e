-- Workers: their heartbeats, and the queue of jobs' runs that they serve.
--
-- A worker's session holds an advisory lock, so its death shows at once. Its heartbeat shows that it is not stuck or cut off.

CREATE OR REPLACE VIEW sto._live_workers AS
SELECT * FROM sto._workers
WHERE heartbeat_at > clock_timestamp() - interval '30 seconds' AND (pg_is_in_recovery() OR sto._holds_lock(backend_pid, id));

CREATE OR REPLACE VIEW sto.workers WITH (security_barrier) AS
SELECT id AS worker_id, role, worker.host, pid, serves_jobs, serves_calls,
    CASE WHEN id NOT IN (SELECT id FROM sto._live_workers) THEN 'lost' WHEN is_stopping THEN 'stopping'
        WHEN job_run_id IS NOT NULL THEN 'busy' ELSE 'idle' END AS state,
    job_run_id, worker.started_at, heartbeat_at
FROM sto._workers AS worker
LEFT JOIN LATERAL (
    SELECT run_id FROM sto._job_runs WHERE state = 'running' AND worker_id = id ORDER BY started_at DESC LIMIT 1) AS run(job_run_id) ON true
WHERE pg_has_role(coalesce(to_regrole(quote_ident(role))::oid, 0), 'USAGE') OR pg_has_role(coalesce(to_regrole('sto_monitor')::oid, 0), 'USAGE');

COMMENT ON VIEW sto.workers IS 'The workers that you may see. A lost one stays for a day';
COMMENT ON COLUMN sto.workers.pid IS 'Of its process, on its host';
COMMENT ON COLUMN sto.workers.state IS 'idle, busy with a job, stopping, or lost';
COMMENT ON COLUMN sto.workers.job_run_id IS 'The run that it has in hand, in sto.job_runs';

-- A session's first heartbeat registers the worker. A lost one stays in the list for a day.
CREATE OR REPLACE FUNCTION sto._heartbeat(ticket text, worker uuid, worker_host text, worker_pid int, services text[], stopping boolean)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller text := pg_get_userbyid(sto._caller(ticket, CASE WHEN 'calls' = ANY (services) THEN 'sto_worker'::name END));
BEGIN
    INSERT INTO sto._workers AS stored (id, role, host, pid, serves_jobs, serves_calls, is_stopping, backend_pid)
    VALUES (worker, caller, worker_host, worker_pid, 'jobs' = ANY (services), 'calls' = ANY (services), stopping, pg_backend_pid())
    ON CONFLICT (id) DO UPDATE SET (is_stopping, backend_pid, heartbeat_at) = (stopping, pg_backend_pid(), now())
    WHERE stored.role = caller;
    IF NOT sto._holds_lock(pg_backend_pid(), worker) THEN
        PERFORM pg_advisory_lock_shared(sto._run_lock(worker));
        DELETE FROM sto._workers WHERE heartbeat_at < now() - interval '1 day';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sto._end_worker(ticket text, worker uuid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller text := pg_get_userbyid(sto._caller(ticket));
BEGIN
    DELETE FROM sto._workers WHERE id = worker AND role = caller;
END $$;

-- Whatever may give a worker something to do wakes it. The message says nothing, since any role may listen.
CREATE OR REPLACE FUNCTION sto._wake_workers() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    NOTIFY sto_jobs;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER wake_workers AFTER INSERT OR UPDATE ON sto._jobs
FOR EACH ROW EXECUTE FUNCTION sto._wake_workers();
CREATE OR REPLACE TRIGGER wake_workers AFTER INSERT OR UPDATE OF state ON sto._job_runs
FOR EACH ROW WHEN (NEW.state <> 'running') EXECUTE FUNCTION sto._wake_workers();

-- Says when the tick after `seen` is. It changes nothing if the schedule has moved on or been replaced meanwhile.
CREATE OR REPLACE FUNCTION sto._set_next_tick(ticket text, job uuid, seen timestamptz, tick timestamptz) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket), job, false);
    UPDATE sto._jobs SET next_tick = tick WHERE id = job AND scheduled_until = seen AND next_tick IS DISTINCT FROM tick;
END $$;

-- Deals with the ticks from `seen` to `until`. Of the workers that saw them, one submits a run, unless an earlier tick's still waits.
CREATE OR REPLACE FUNCTION sto._submit_tick(ticket text, job uuid, seen timestamptz, until timestamptz, next timestamptz) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    stored sto._jobs := sto._job(caller, job, true);
BEGIN
    UPDATE sto._jobs SET scheduled_until = until, next_tick = next WHERE id = job AND scheduled_until = seen AND NOT is_paused;
    IF FOUND AND NOT EXISTS (SELECT FROM sto._job_runs WHERE job_id = job AND state = 'submitted' AND cause = 'schedule' AND mode = 'fresh') THEN
        PERFORM sto._queue_run(caller, stored, 'schedule', '{}', false, false, NULL);
    END IF;
END $$;

-- The machine that has the folders which a run's finished tasks may have used, if it has had such a task.
CREATE OR REPLACE FUNCTION sto._host_of_folders(first_run uuid) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT host FROM sto._job_runs AS run JOIN sto._task_runs AS task USING (run_id)
    WHERE first_run_id = first_run AND task.state = 'succeeded' AND kind IN ('script', 'job') ORDER BY task.started_at DESC LIMIT 1);

-- Another machine could only fail such a run, so it leaves the run to that one for a while.
CREATE OR REPLACE FUNCTION sto._is_kept_for_another(first_run uuid, runner_host text, since timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN since > now() - interval '10 minutes' AND coalesce(sto._host_of_folders(first_run) <> runner_host, false);

-- Takes over a run of the caller's whose runner is gone. A runner that has only lost its connection, as in a restart of
-- the database, has some seconds to come back. `wait_seconds` says when the first of those periods ends.
CREATE OR REPLACE FUNCTION sto._take_over_run(ticket text, runner_host text, worker uuid, OUT run uuid, OUT wait_seconds float8)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    lost record;
    due timestamptz;
BEGIN
    FOR lost IN
        SELECT run_id, first_run_id, lost_at FROM sto._job_runs AS stored JOIN sto._live_jobs ON id = job_id JOIN sto._jobs USING (id)
        WHERE state = 'running' AND owner_id = caller AND NOT is_paused AND sto._is_abandoned(stored)
        ORDER BY started_at FOR NO KEY UPDATE OF stored SKIP LOCKED
    LOOP
        UPDATE sto._job_runs SET lost_at = now() WHERE run_id = lost.run_id AND lost_at IS NULL;
        due := coalesce(lost.lost_at, now()) + interval '10 seconds';
        IF due > now() THEN
            wait_seconds := least(wait_seconds, extract(epoch FROM due - now()));
        ELSIF NOT sto._is_kept_for_another(lost.first_run_id, runner_host, due) THEN
            run := lost.run_id;
            UPDATE sto._job_runs SET takeovers = takeovers + 1, worker_id = worker, host = coalesce(sto._host_of_folders(first_run_id), runner_host)
            WHERE run_id = run;
            PERFORM sto._hold_run(run), sto._fail_open_attempts(run);
            RETURN;
        END IF;
    END LOOP;
END $$;

-- Starts the caller's oldest submitted run whose job is idle. A run that cannot start is marked as failed, and its id is given too.
CREATE OR REPLACE FUNCTION sto._claim_run(ticket text, runner_host text, worker uuid) RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    claimed record;
    hint text;
BEGIN
    PERFORM sto._tidy_schemas();
    SELECT run_id, job INTO claimed FROM sto._job_runs AS run JOIN sto._jobs AS job ON id = job_id JOIN sto._live_jobs USING (id)
    WHERE state = 'submitted' AND owner_id = caller AND NOT is_paused AND NOT sto._is_kept_for_another(first_run_id, runner_host, submitted_at)
        -- The rest of a run whose worker has stopped goes before the job's other runs.
        AND NOT EXISTS (
            SELECT FROM sto._job_runs AS other WHERE other.job_id = job.id AND (other.state = 'running'
                OR other.state = 'submitted' AND other.first_run_id <> other.run_id AND run.first_run_id = run.run_id))
    ORDER BY submitted_at LIMIT 1 FOR NO KEY UPDATE OF run, job SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    BEGIN
        PERFORM sto._take_run(claimed.job, claimed.run_id, runner_host);
        UPDATE sto._job_runs SET worker_id = worker WHERE run_id = claimed.run_id;
    EXCEPTION
        WHEN SQLSTATE 'ST603' THEN
            RETURN NULL;
        WHEN SQLSTATE 'ST604' OR SQLSTATE 'ST605' OR SQLSTATE 'ST001' THEN
            GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
            UPDATE sto._job_runs SET state = 'failed', ended_at = clock_timestamp(), error = SQLERRM || E'\nHint: ' || hint
            WHERE run_id = claimed.run_id;
    END;
    RETURN claimed.run_id;
END $$;

-- For a worker that stops between two tasks. It ends the run, and submits one that goes on from there.
CREATE OR REPLACE FUNCTION sto._hand_back_run(ticket text, run uuid, reason text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._end_run(ticket, run, 'cancelled', reason);
    INSERT INTO sto._job_runs (run_id, job_id, first_run_id, state, cause, mode, parameters, submitted_by, only_task)
    SELECT gen_random_uuid(), job_id, first_run_id, 'submitted', cause, CASE WHEN only_task IS NULL THEN 'resume' ELSE mode END,
        parameters, submitted_by, only_task
    FROM sto._job_runs WHERE run_id = run AND NOT sto._is_cancelled(run);
END $$;
