-- The job catalog.
--
-- A role sees, submits, replaces and drops its own jobs and those of the roles whose rights it has. Only the owner
-- itself runs one: a job's SQL has the rights of the session that runs it, and could undo any SET ROLE.
-- sto_monitor sees every job and its runs, but none of the texts that may hold data: tasks, parameters, logs and errors.
-- A role that may only submit a job sees as much of that job, and of the runs that it has submitted.

-- The jobs whose schemas exist. `owner_id` is 0 once the owner has been dropped or renamed.
CREATE OR REPLACE VIEW sto._live_jobs AS
SELECT id, namespace, schema AS project, coalesce(pg_roles.oid, 0) AS owner_id
FROM sto._jobs JOIN sto._live_schemas USING (schema_id)
LEFT JOIN sto._job_owners ON job_id = id
LEFT JOIN pg_roles ON rolname = owner AND pg_roles.oid = coalesce(role::oid, pg_roles.oid);

CREATE OR REPLACE VIEW sto._live_job_grants AS
SELECT job_id, oid AS role_id, role_name FROM sto._job_grants JOIN pg_roles ON oid = role AND rolname = role_name;

CREATE OR REPLACE VIEW sto.jobs WITH (security_barrier) AS
SELECT project, name, CASE WHEN is_yours THEN description END AS description, CASE WHEN is_yours THEN notes END AS notes,
    tags, CASE WHEN is_yours THEN parameters END AS parameters, schedule, timezone, owner, created_at, updated_at,
    scheduled_until, id AS job_id, is_yours, CASE WHEN NOT is_paused THEN next_tick END AS next_run_at,
    NOT is_paused AND coalesce(least(next_tick, (
        SELECT min(submitted_at) FROM sto._job_runs WHERE job_id = id AND state = 'submitted' AND cause = 'schedule')
    ) < now() - interval '1 minute', false) AS is_overdue,
    is_paused, CASE WHEN is_yours THEN notify END AS notify
FROM sto._jobs JOIN sto._live_jobs USING (id), pg_has_role(owner_id, 'USAGE') AS is_yours
WHERE is_yours OR pg_has_role(coalesce(to_regrole('sto_monitor')::oid, 0), 'USAGE')
    OR id IN (SELECT job_id FROM sto._live_job_grants WHERE pg_has_role(role_id, 'USAGE'));

COMMENT ON VIEW sto.jobs IS 'The stored jobs that you may see';
COMMENT ON COLUMN sto.jobs.project IS 'Its schema';
COMMENT ON COLUMN sto.jobs.parameters IS 'The type and the default of each';
COMMENT ON COLUMN sto.jobs.scheduled_until IS 'The schedule''s ticks up to this moment have been dealt with';
COMMENT ON COLUMN sto.jobs.is_yours IS 'Whether you have its owner''s rights. If not, the texts that may hold data are NULL';
COMMENT ON COLUMN sto.jobs.is_overdue IS 'Whether a scheduled run is over a minute late in starting';
COMMENT ON COLUMN sto.jobs.notify IS 'The addresses that hear of a failure and of the recovery';

CREATE OR REPLACE VIEW sto.job_grants WITH (security_barrier) AS
SELECT project, name AS job, role_name AS role, job_id
FROM sto.jobs JOIN sto._live_job_grants USING (job_id) WHERE is_yours OR pg_has_role(role_id, 'USAGE');

COMMENT ON VIEW sto.job_grants IS 'The roles that may submit a job, by sto.grant_job';

CREATE OR REPLACE VIEW sto.tasks WITH (security_barrier) AS
SELECT project, jobs.name AS job, position, task.name, kind, definition,
    ARRAY(SELECT file_name FROM sto._task_file_parts AS part
        WHERE (part.job_id, part.task, start) = (task.job_id, task.name, 0) ORDER BY 1) AS files,
    job_id
FROM sto.jobs JOIN sto._tasks AS task USING (job_id) WHERE is_yours;

COMMENT ON VIEW sto.tasks IS 'The tasks of your jobs';
COMMENT ON COLUMN sto.tasks.position IS 'In the order in which they run';
COMMENT ON COLUMN sto.tasks.definition IS 'Its keys, as in the job''s file';
COMMENT ON COLUMN sto.tasks.files IS 'The files that are stored with it';

-- `name` is job or project.job. A bare name is that of public's job, else of the only job that has it. It looks among the
-- caller's own jobs, and only if none has the name, among `others`.
CREATE OR REPLACE FUNCTION sto._find_job(caller oid, name text, others uuid[] DEFAULT '{}') RETURNS sto._jobs
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[] := regexp_match(name, '^(?:(.*)[.])?([^.]*)$');
    alike text[];
    found_id uuid;
BEGIN
    SELECT spelled, chosen INTO alike, found_id
    FROM (
        SELECT is_own, array_agg(project || '.' || job.name ORDER BY project) AS spelled,
            coalesce(min(id::text) FILTER (WHERE project = sto._schema_named(coalesce(parts[1], 'public'))),
                CASE WHEN parts[1] IS NULL AND count(*) = 1 THEN min(id::text) END) AS chosen
        FROM sto._jobs AS job JOIN sto._live_jobs USING (id), pg_has_role(caller, owner_id, 'USAGE') AS is_own
        WHERE (is_own OR id = ANY (others)) AND lower(job.name) = lower(parts[2]) GROUP BY is_own
    ) AS by_owner
    ORDER BY parts[1] IS NOT NULL AND chosen IS NULL, is_own DESC LIMIT 1;
    IF found_id IS NULL THEN
        PERFORM sto._refuse('ST104', format('you have no job %L', name),
            coalesce('Did you mean ' || array_to_string(alike, ' or ') || '?', '`stoperator job list` and sto.jobs list yours.'));
    END IF;
    RETURN (SELECT job FROM sto._jobs AS job WHERE id = found_id);
END $$;

CREATE OR REPLACE FUNCTION sto._job_named(ticket text, name text) RETURNS uuid
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (sto._find_job(sto._caller(ticket), name)).id;

-- Tells whether that has changed anything. An administrator may pause any job.
CREATE OR REPLACE FUNCTION sto._set_paused(ticket text, name text, paused boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
    job sto._jobs := sto._find_job(caller, name, ARRAY(SELECT id FROM sto._jobs WHERE sto._sees_role(caller, 'sto_admin')));
BEGIN
    UPDATE sto._jobs SET is_paused = paused WHERE id = job.id AND is_paused <> paused;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION sto.pause_job(name text) RETURNS boolean
LANGUAGE sql RETURN sto._set_paused(sto._ticket(), name, true);

CREATE OR REPLACE FUNCTION sto.resume_job(name text) RETURNS boolean
LANGUAGE sql RETURN sto._set_paused(sto._ticket(), name, false);

CREATE OR REPLACE FUNCTION sto._set_job_grant(ticket text, name text, grantee text, granted boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job sto._jobs := sto._find_job(sto._caller(ticket), name);
    grantee_id oid := sto._role_named(grantee);
BEGIN
    DELETE FROM sto._job_grants WHERE job_id = job.id AND role = grantee_id;
    INSERT INTO sto._job_grants SELECT job.id, grantee_id, grantee WHERE granted ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION sto.grant_job(name text, role text) RETURNS void
LANGUAGE sql RETURN sto._set_job_grant(sto._ticket(), name, role, true);

CREATE OR REPLACE FUNCTION sto.revoke_job(name text, role text) RETURNS void
LANGUAGE sql RETURN sto._set_job_grant(sto._ticket(), name, role, false);

CREATE OR REPLACE FUNCTION sto._job(caller oid, job uuid, to_run boolean) RETURNS sto._jobs
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner_role oid := (SELECT owner_id FROM sto._live_jobs WHERE id = job);
    stored sto._jobs;
BEGIN
    SELECT * INTO stored FROM sto._jobs WHERE id = job AND pg_has_role(caller, owner_role, 'USAGE');
    IF NOT FOUND THEN
        PERFORM sto._refuse('ST104', 'the job does not exist', 'It may have been dropped just now. sto.jobs lists yours.');
    ELSIF to_run AND owner_role <> caller THEN
        PERFORM sto._refuse('42501',
            format('job %L belongs to %I, and would run with the rights of %s', stored.name, stored.owner, caller::regrole),
            format('Connect as %I, or call sto.submit_job, which leaves it to that role''s worker.', stored.owner));
    END IF;
    RETURN stored;
END $$;

CREATE OR REPLACE FUNCTION sto._require_own_job(ticket text, job uuid) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket), job, true);
END $$;

-- `job` has the job's keys, and `tasks` as [{kind, definition}]. Replacing keeps the owner, the runs, the project folder,
-- the grants and a pause. With `updated_at`, it replaces only the version of that moment.
CREATE OR REPLACE FUNCTION sto._store_job(ticket text, job json, replacing boolean) RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket, 'sto_author');
    given sto._jobs := json_populate_record(NULL::sto._jobs, job);
    target text := sto._schema_named(job->>'project');
    target_oid oid := (SELECT oid FROM pg_namespace WHERE nspname = target);
    target_id text;
    stored_id uuid;
BEGIN
    IF target IS NULL OR starts_with(target, 'pg_') THEN
        PERFORM sto._refuse('ST104', format('there is no schema %L to be the job''s project', job->>'project'), 'Make it with CREATE SCHEMA.');
    ELSIF NOT has_schema_privilege(caller, target_oid, 'CREATE') THEN
        PERFORM sto._refuse('42501', format('permission denied to create a job in schema %I', target),
            format('Name another project, or ask its owner for: GRANT CREATE ON SCHEMA %I TO %s', target, caller::regrole));
    END IF;
    target_id := sto._schema_id(target_oid);
    IF given.updated_at IS NOT NULL THEN
        PERFORM FROM sto._jobs WHERE (schema_id, lower(name), updated_at) = (target_id, lower(given.name), given.updated_at) FOR UPDATE;
        IF NOT FOUND THEN
            PERFORM sto._refuse('ST607', format('job %L has been changed or dropped since you opened it', given.name),
                'Export your version to keep it. Then discard your changes, and make them again in the newer one.');
        END IF;
    END IF;
    INSERT INTO sto._jobs AS old (schema_id, name, owner, description, notes, tags, parameters, schedule, timezone, notify)
    VALUES (target_id, given.name, pg_get_userbyid(caller), given.description, given.notes,
        coalesce(given.tags, '{}'), coalesce(given.parameters, '{}'), given.schedule, given.timezone, coalesce(given.notify, '{}'))
    ON CONFLICT (schema_id, lower(name)) DO UPDATE
    SET (name, description, notes, tags, parameters, schedule, timezone, notify, updated_at) = (excluded.name, excluded.description,
            excluded.notes, excluded.tags, excluded.parameters, excluded.schedule, excluded.timezone, excluded.notify, now()),
        next_tick = NULL,
        scheduled_until = CASE WHEN (old.schedule, old.timezone) IS NOT DISTINCT FROM (excluded.schedule, excluded.timezone)
            THEN old.scheduled_until ELSE now() END
    WHERE replacing
    RETURNING id INTO stored_id;
    IF NOT FOUND THEN
        PERFORM sto._refuse('ST105', format('job %L already exists in project %I', given.name, target),
            'Pass --replace, or replace=True, which keeps its runs and its project folder.');
    ELSIF NOT pg_has_role(caller, (SELECT owner_id FROM sto._live_jobs WHERE id = stored_id), 'USAGE') THEN
        PERFORM sto._refuse('42501', format('job %L belongs to another role', given.name), 'Choose another name or project.');
    END IF;
    INSERT INTO sto._job_owners SELECT id, owner_id FROM sto._live_jobs WHERE id = stored_id ON CONFLICT DO NOTHING;
    DELETE FROM sto._tasks WHERE job_id = stored_id;
    INSERT INTO sto._tasks
    SELECT stored_id, task->'definition'->>'name', n, task->>'kind', task->'definition'
    FROM json_array_elements(job->'tasks') WITH ORDINALITY AS listed(task, n);
    PERFORM sto._check_script_grants(caller, kind, definition::jsonb) FROM sto._tasks WHERE job_id = stored_id;
    RETURN stored_id;
END $$;

CREATE OR REPLACE FUNCTION sto._store_task_file(ticket text, job uuid, task text, file_name text, whole bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket, 'sto_author'), job, false), sto._check_file(file_name, whole);
    INSERT INTO sto._task_file_parts
    SELECT job, task, file_name, * FROM sto._parts(whole) UNION ALL SELECT job, task, file_name, 0, whole WHERE whole = '';
END $$;

CREATE OR REPLACE FUNCTION sto._task_files(ticket text, job uuid) RETURNS SETOF sto._task_file_parts
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket), job, false);
    RETURN QUERY SELECT * FROM sto._task_file_parts WHERE job_id = job ORDER BY task, file_name, start;
END $$;

CREATE OR REPLACE FUNCTION sto._project_folder(ticket text, job uuid) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket), job, false);
    RETURN QUERY SELECT content FROM sto._project_parts WHERE job_id = job ORDER BY start;
END $$;

-- NULL until a run has saved it.
CREATE OR REPLACE FUNCTION sto._project_version(ticket text, job uuid) RETURNS uuid
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._job(sto._caller(ticket), job, false);
    RETURN (SELECT saving_run_id FROM sto._project_parts WHERE job_id = job AND start = 0);
END $$;

-- Whoever owns it, since several roles may work on one machine.
CREATE OR REPLACE FUNCTION sto._job_exists(ticket text, job uuid) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket);
    RETURN EXISTS (SELECT FROM sto._live_jobs WHERE id = job);
END $$;

-- As with tables, the schema's owner may drop it too.
CREATE OR REPLACE FUNCTION sto._drop_job(ticket text, name text, if_exists boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket, 'sto_author');
    parts text[] := regexp_match(name, '^(?:(.*)[.])?([^.]*)$');
    stored sto._jobs;
BEGIN
    PERFORM sto._tidy_schemas();
    SELECT job.* INTO stored FROM sto._jobs AS job JOIN sto._live_jobs USING (id)
    WHERE project = coalesce(sto._schema_named(parts[1]), parts[1], 'public') AND lower(job.name) = lower(parts[2])
        AND (pg_has_role(caller, owner_id, 'USAGE')
            OR pg_has_role(caller, (SELECT nspowner FROM pg_namespace WHERE oid = namespace), 'USAGE'))
    FOR UPDATE OF job;
    IF NOT FOUND AND if_exists IS NOT true THEN
        PERFORM sto._refuse('ST104', format('you have no job %L in project %s', parts[2], coalesce(parts[1], 'public')),
            'Write project.job for a job of another project. `stoperator job list` and sto.jobs list yours.');
    END IF;
    PERFORM sto._refuse_if_running(stored);
    DELETE FROM sto._jobs WHERE id = stored.id;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION sto.drop_job(name text, if_exists boolean DEFAULT false) RETURNS boolean
LANGUAGE sql RETURN sto._drop_job(sto._ticket(), name, if_exists);

-- The table that a task's `into` names, which need not exist. A bare name is in the project.
CREATE OR REPLACE FUNCTION sto._task_target(project text, target text, OUT schema text, OUT name text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[];
BEGIN
    BEGIN
        parts := parse_ident(target);
    EXCEPTION WHEN invalid_parameter_value THEN
        parts := ARRAY[target];
    END;
    schema := coalesce(parts[cardinality(parts) - 1], project);
    name := parts[cardinality(parts)];
    IF cardinality(parts) > 2 OR to_regnamespace(quote_ident(schema)) IS NULL OR starts_with(schema, 'pg_') THEN
        PERFORM sto._refuse('ST006', format('there is no schema to create %s in', target),
            'Write table or schema.table, with a schema that exists. A temporary table would not outlive its task.');
    ELSIF name::name::text <> name THEN
        PERFORM sto._refuse('ST006', format('PostgreSQL would cut the name %s short', target), 'Use at most 63 bytes.');
    END IF;
    -- As for a source: by its SQL name, else by its exact name.
    IF to_regclass(format('%I.%I', schema, name)) IS NULL
        AND EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace(quote_ident(schema)) AND relname = target)
    THEN
        name := target;
    END IF;
END $$;
