-- Files and jobs were stored under their schema's name. They are now stored under an id, which
-- functions/12-schemas.sql ties to the schema itself.

DO $$
DECLARE
    missing text := (
        SELECT string_agg(quote_ident(name), ', ' ORDER BY name)
        FROM (SELECT schema FROM sto._files UNION SELECT project FROM sto._jobs) AS used(name)
        WHERE name NOT IN (SELECT nspname FROM pg_namespace));
BEGIN
    -- Only their owners know which were renamed and which were dropped.
    IF missing IS NOT NULL THEN
        RAISE USING ERRCODE = 'ST104', MESSAGE = 'files or jobs are stored for schemas that have been renamed or dropped: ' || missing,
            HINT = 'Nothing was changed. To keep those of a renamed schema, give it its old name for the time of the upgrade. '
                'To discard the rest, run: DELETE FROM sto._files WHERE to_regnamespace(quote_ident(schema)) IS NULL; '
                'DELETE FROM sto._jobs WHERE to_regnamespace(quote_ident(project)) IS NULL';
    END IF;
END $$;

-- With its event triggers.
DROP FUNCTION IF EXISTS sto._follow_schemas() CASCADE;

CREATE TABLE sto._schemas (
    -- Also the name of its anchor.
    id text PRIMARY KEY DEFAULT '_schema_' || replace(gen_random_uuid()::text, '-', ''),
    -- As last seen, for rows that are copied without their anchors.
    name text NOT NULL,
    -- It holds only while the next two are the cluster's system identifier and the anchor's OID.
    namespace oid UNIQUE,
    cluster bigint,
    anchor oid
);
INSERT INTO sto._schemas (name) SELECT schema FROM sto._files UNION SELECT project FROM sto._jobs;

-- The columns keep their type, because users' views depend on them through ours.
ALTER TABLE sto._files RENAME schema TO schema_id;
UPDATE sto._files SET schema_id = stored.id FROM sto._schemas AS stored WHERE stored.name = schema_id;
ALTER TABLE sto._files ADD FOREIGN KEY (schema_id) REFERENCES sto._schemas ON DELETE CASCADE;

ALTER TABLE sto._jobs RENAME project TO schema_id;
UPDATE sto._jobs SET schema_id = stored.id FROM sto._schemas AS stored WHERE stored.name = schema_id;
ALTER TABLE sto._jobs ADD FOREIGN KEY (schema_id) REFERENCES sto._schemas ON DELETE CASCADE;

-- The name by which the runner knows the project.
ALTER TABLE sto._job_runs ADD project_name text;

-- As with grants, a role owns a job while both the role and its name match. This is a table of its own, so that
-- the jobs can still be restored where a role is missing.
CREATE TABLE sto._job_owners (
    job_id uuid PRIMARY KEY REFERENCES sto._jobs ON DELETE CASCADE,
    role regrole NOT NULL
);
INSERT INTO sto._job_owners SELECT id, coalesce(to_regrole(quote_ident(owner))::oid, 0) FROM sto._jobs;
