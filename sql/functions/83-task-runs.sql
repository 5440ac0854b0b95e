-- What a run records as it goes, and the views of it.

-- A run may end, and its lock go, after a reader's snapshot. So the row is read again once the lock is seen to be gone.
CREATE OR REPLACE FUNCTION sto._has_died(ticket text, run uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket);
    PERFORM FROM sto._job_runs AS stored WHERE run_id = run AND sto._is_abandoned(stored);
    PERFORM FROM sto._job_runs WHERE FOUND AND run_id = run AND state = 'running';
    RETURN FOUND;
END $$;

-- No security barrier, so that a query of either view below can start from an index.
CREATE OR REPLACE VIEW sto._shown_job_runs AS
SELECT run_id, project, name AS job, is_yours, shown.state,
    CASE WHEN NOT is_yours THEN NULL WHEN shown.state <> run.state THEN 'the runner died, or lost its connection' ELSE error END AS error,
    CASE WHEN is_yours THEN run.parameters END AS parameters, cause, mode, appended, submitted_by, submitted_at, started_at, ended_at, host,
    first_run_id, parent_run_id, parent_task, job_id, only_task, worker_id, takeovers, CASE WHEN is_yours THEN notify_error END AS notify_error
FROM sto.jobs JOIN sto._job_runs AS run USING (job_id),
    LATERAL (
        SELECT CASE WHEN run.state <> 'running' THEN run.state WHEN sto._has_died(sto._ticket(), run.run_id) THEN 'failed' ELSE 'running' END
        OFFSET 0) AS shown(state)
WHERE is_yours OR pg_has_role(coalesce(to_regrole('sto_monitor')::oid, 0), 'USAGE') OR submitted_by = current_user;

CREATE OR REPLACE VIEW sto.job_runs WITH (security_barrier) AS
SELECT run_id, project, job, state,
    (SELECT CASE WHEN task.state <> 'succeeded' THEN task END FROM sto._task_runs AS task WHERE task.run_id = run.run_id
        ORDER BY task.started_at DESC LIMIT 1) AS task,
    error, parameters, cause, mode, appended, submitted_by, submitted_at, started_at, ended_at, host,
    first_run_id, parent_run_id, parent_task, job_id, only_task, worker_id, takeovers, notify_error
FROM sto._shown_job_runs AS run;

COMMENT ON VIEW sto.job_runs IS 'A row for each run of a job';
COMMENT ON COLUMN sto.job_runs.state IS 'submitted, running, succeeded, failed or cancelled';
COMMENT ON COLUMN sto.job_runs.task IS 'The latest task, unless that has succeeded';
COMMENT ON COLUMN sto.job_runs.cause IS 'run, submit, schedule, or job for a task of another job';
COMMENT ON COLUMN sto.job_runs.mode IS 'fresh, resume or restart';
COMMENT ON COLUMN sto.job_runs.appended IS 'Whether it has appended rows, which a fresh run would append again';
COMMENT ON COLUMN sto.job_runs.first_run_id IS 'Its own id, or that of the first of the runs that it resumes';
COMMENT ON COLUMN sto.job_runs.parent_run_id IS 'The run of the job that it is nested in';
COMMENT ON COLUMN sto.job_runs.only_task IS 'The one task that it was asked to run';
COMMENT ON COLUMN sto.job_runs.takeovers IS 'How often a worker has taken it over from a runner that was lost';
COMMENT ON COLUMN sto.job_runs.notify_error IS 'Why a notification could not be sent';

CREATE OR REPLACE VIEW sto.task_runs WITH (security_barrier) AS
SELECT task_run_id, run_id, project, job, task.task, kind, tags,
    CASE task.state WHEN 'running' THEN run.state ELSE task.state END AS state,
    task.started_at, task.ended_at, rows,
    CASE WHEN is_yours THEN job_log END AS job_log, CASE WHEN is_yours THEN error_log END AS error_log, sqlstate,
    CASE WHEN NOT is_yours THEN NULL WHEN task.state = 'running' THEN run.error ELSE task.error END AS error, script_run_id, attempt
FROM sto._shown_job_runs AS run JOIN sto._task_runs AS task USING (run_id);

COMMENT ON VIEW sto.task_runs IS 'A row for each attempt of a job''s task';
COMMENT ON COLUMN sto.task_runs.run_id IS 'In sto.job_runs';
COMMENT ON COLUMN sto.task_runs.rows IS 'How many it stored';
COMMENT ON COLUMN sto.task_runs.job_log IS 'A script''s stdout, and PostgreSQL''s notices';
COMMENT ON COLUMN sto.task_runs.error_log IS 'A script''s stderr, and warnings';
COMMENT ON COLUMN sto.task_runs.script_run_id IS 'In sto.runs';

-- Locks the run, so that no other can start until this transaction has ended.
CREATE OR REPLACE FUNCTION sto._own_run(caller oid, run uuid) RETURNS sto._job_runs
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored sto._job_runs;
BEGIN
    PERFORM sto._job(caller, (SELECT job_id FROM sto._job_runs WHERE run_id = run), true);
    SELECT * INTO stored FROM sto._job_runs WHERE run_id = run AND state = 'running' FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        PERFORM sto._refuse_taken_over();
    END IF;
    RETURN stored;
END $$;

-- A runner knows its project by name, so after a rename its tasks would read and write another schema.
CREATE OR REPLACE FUNCTION sto._refuse_if_renamed(run sto._job_runs) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._refuse('ST104', format('project %I was renamed to %I while the job ran', run.project_name, project),
        'Go on under the new name with --resume.')
    FROM sto._live_jobs WHERE id = run.job_id AND project <> run.project_name;
END $$;

CREATE OR REPLACE FUNCTION sto._is_cancelled(run uuid) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM sto._cancel_requests WHERE run_id = run AND of_job);

-- A failure after sto.cancel_run has asked for the run's end counts as that end.
CREATE OR REPLACE FUNCTION sto._ending(run uuid, state text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN state = 'failed' AND sto._is_cancelled(run) THEN 'cancelled' ELSE sto._choice('state', state, 'failed', 'cancelled', 'succeeded') END;

CREATE OR REPLACE FUNCTION sto._refuse_if_cancelled(ticket text, run uuid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket);
    PERFORM sto._refuse('57014', 'the run was cancelled by sto.cancel_run', 'The tasks that had succeeded keep what they stored.')
    WHERE sto._is_cancelled(run);
END $$;

CREATE OR REPLACE FUNCTION sto._begin_task(ticket text, run uuid, name text, kind text, tags text[]) RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    begun uuid;
BEGIN
    PERFORM sto._refuse_if_renamed(sto._own_run(sto._caller(ticket), run));
    PERFORM sto._fail_open_attempts(run);
    -- NULL if an attempt that was committing has succeeded by now.
    INSERT INTO sto._task_runs (run_id, task, kind, tags, attempt)
    SELECT run, name, _begin_task.kind, _begin_task.tags, count(*) + 1 FROM sto._task_runs WHERE run_id = run AND task = name
    HAVING count(*) FILTER (WHERE state = 'succeeded') = 0
    RETURNING task_run_id INTO begun;
    RETURN begun;
END $$;

-- A success is recorded in the transaction that writes the task's tables. So the state that this gives for a failure
-- tells whether they were written all the same, by a commit whose answer was lost.
CREATE OR REPLACE FUNCTION sto._end_task(ticket text, task_run uuid, outcome jsonb, has_appended boolean) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    run sto._job_runs := sto._own_run(caller, (SELECT run_id FROM sto._task_runs WHERE task_run_id = task_run));
    given sto._task_runs := jsonb_populate_record(NULL::sto._task_runs, outcome);
BEGIN
    PERFORM sto._refuse_if_renamed(run), sto._refuse_if_cancelled(ticket, run.run_id) WHERE given.state = 'succeeded';
    UPDATE sto._task_runs
    SET (state, ended_at, rows, script_run_id, job_log, error_log, sqlstate, error) = (sto._ending(run.run_id, given.state), clock_timestamp(),
        given.rows, given.script_run_id, given.job_log, given.error_log, given.sqlstate, given.error)
    WHERE task_run_id = task_run AND state = 'running';
    IF NOT FOUND AND given.state = 'succeeded' THEN
        PERFORM sto._refuse_taken_over();
    END IF;
    -- A fresh run of any job above this one would append the rows again too.
    WITH RECURSIVE above (first_run_id, parent_run_id) AS (
        SELECT run.first_run_id, run.parent_run_id WHERE has_appended
        UNION
        SELECT parent.first_run_id, parent.parent_run_id FROM above JOIN sto._job_runs AS parent ON parent.run_id = above.parent_run_id
    )
    UPDATE sto._job_runs SET appended = true WHERE first_run_id IN (SELECT first_run_id FROM above);
    RETURN (SELECT state FROM sto._task_runs WHERE task_run_id = task_run);
END $$;

-- The part at 0 replaces the saved folder. The runner sends them in the transaction that ends the run.
CREATE OR REPLACE FUNCTION sto._save_project_part(ticket text, run uuid, part_start bigint, part bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    job uuid := (sto._own_run(sto._caller(ticket), run)).job_id;
BEGIN
    DELETE FROM sto._project_parts WHERE job_id = job AND part_start = 0;
    INSERT INTO sto._project_parts VALUES (job, part_start, part, run);
    PERFORM sto._check_project_size(sum(length(content))) FROM sto._project_parts WHERE job_id = job;
END $$;

CREATE OR REPLACE FUNCTION sto._check_project_size(size numeric) RETURNS void
LANGUAGE sql STABLE
RETURN (
    SELECT sto._refuse('ST401', format('the project folder has %s, over the project limit of %s', pg_size_pretty(size), pg_size_pretty(value)),
        'Keep less in ./project, or ask an administrator to raise the limit: sto.set_limit(''project'', ...).')
    FROM sto.limits WHERE name = 'project' AND size > value);

-- Gives the state that it has recorded.
CREATE OR REPLACE FUNCTION sto._end_run(ticket text, run uuid, ending text, reason text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
BEGIN
    PERFORM sto._own_run(caller, run);
    PERFORM sto._refuse_if_cancelled(ticket, run) WHERE ending = 'succeeded';
    ending := sto._ending(run, ending);
    PERFORM sto._fail_open_attempts(run);
    UPDATE sto._job_runs SET state = ending, error = reason, ended_at = clock_timestamp() WHERE run_id = run;
    PERFORM sto._note_growth(pg_get_userbyid(caller), sum(sto._log_bytes(job_log, error_log))::bigint)
    FROM sto._task_runs WHERE run_id = run HAVING count(*) > 0;
    RETURN ending;
END $$;

CREATE OR REPLACE FUNCTION sto._set_notify_error(ticket text, run uuid, reason text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket), (SELECT job_id FROM sto._job_runs WHERE run_id = run), true);
    UPDATE sto._job_runs SET notify_error = reason WHERE run_id = run;
END $$;
