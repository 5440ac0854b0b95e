CREATE TABLE sto._jobs (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    project text NOT NULL,
    name text NOT NULL,
    owner text NOT NULL,
    description text,
    notes text,
    tags text[] NOT NULL,
    -- {name: {type, default}}, with each default as text.
    parameters jsonb NOT NULL,
    schedule text,
    timezone text,
    -- The schedule's ticks up to this moment have been dealt with.
    scheduled_until timestamptz NOT NULL DEFAULT now(),
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX ON sto._jobs (project, lower(name));

CREATE TABLE sto._tasks (
    job_id uuid REFERENCES sto._jobs ON DELETE CASCADE,
    name text,
    position int NOT NULL,
    kind text NOT NULL,
    -- Not jsonb, which would reorder a script's inputs.
    definition json NOT NULL,
    PRIMARY KEY (job_id, name)
);

CREATE TABLE sto._task_file_parts (
    job_id uuid,
    task text,
    file_name text,
    start bigint,
    content bytea NOT NULL,
    PRIMARY KEY (job_id, task, file_name, start),
    FOREIGN KEY (job_id, task) REFERENCES sto._tasks ON DELETE CASCADE
);

-- A job's project folder, as a tar archive.
CREATE TABLE sto._project_parts (
    job_id uuid REFERENCES sto._jobs ON DELETE CASCADE,
    start bigint,
    content bytea NOT NULL,
    saving_run_id uuid NOT NULL,
    PRIMARY KEY (job_id, start)
);
-- PostgreSQL's compression would take minutes over gigabytes of models.
ALTER TABLE sto._project_parts ALTER content SET STORAGE EXTERNAL;

CREATE TABLE sto._job_runs (
    run_id uuid PRIMARY KEY,
    job_id uuid NOT NULL REFERENCES sto._jobs ON DELETE CASCADE,
    -- The run itself, unless it resumes another. Runs that share it share their finished tasks.
    first_run_id uuid NOT NULL,
    parent_run_id uuid,
    parent_task text,
    state text NOT NULL CHECK (state IN ('submitted', 'running', 'succeeded', 'failed', 'cancelled')),
    cause text NOT NULL CHECK (cause IN ('run', 'submit', 'schedule', 'job')),
    mode text NOT NULL CHECK (mode IN ('fresh', 'resume', 'restart')),
    parameters jsonb NOT NULL,
    appended boolean NOT NULL DEFAULT false,
    submitted_by text NOT NULL,
    submitted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- NULL also for a run that was refused, which therefore never counts as the job's last.
    started_at timestamptz,
    ended_at timestamptz,
    host text,
    backend_pid int,
    error text
);
CREATE INDEX ON sto._job_runs (job_id, started_at);
CREATE INDEX ON sto._job_runs (first_run_id);
CREATE INDEX ON sto._job_runs (submitted_at) WHERE state = 'submitted';

CREATE TABLE sto._task_runs (
    task_run_id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    run_id uuid NOT NULL REFERENCES sto._job_runs ON DELETE CASCADE,
    task text NOT NULL,
    kind text NOT NULL,
    tags text[] NOT NULL,
    state text NOT NULL DEFAULT 'running' CHECK (state IN ('running', 'succeeded', 'failed', 'cancelled')),
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    rows bigint,
    script_run_id uuid,
    job_log text,
    error_log text,
    sqlstate text,
    error text,
    UNIQUE (run_id, task)
);

-- As with authorizations, a grant holds while both the role and its name match.
CREATE TABLE sto._script_grants (
    kind text,
    role regrole,
    role_name text NOT NULL,
    PRIMARY KEY (kind, role)
);
