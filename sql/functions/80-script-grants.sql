-- Who may have source and target scripts in a job. A script with both inputs and an output needs no grant.

CREATE OR REPLACE VIEW sto.script_grants AS
SELECT kind, role_name AS role
FROM sto._script_grants JOIN pg_roles ON oid = role AND rolname = role_name;

COMMENT ON VIEW sto.script_grants IS 'The roles whose jobs may have source or target scripts';
COMMENT ON COLUMN sto.script_grants.kind IS 'source, for a script without inputs, or target, for one without an output';

CREATE OR REPLACE FUNCTION sto._may_script(caller oid, wanted text) RETURNS boolean
LANGUAGE sql STABLE
RETURN sto._sees_role(caller, 'sto_admin')
    OR pg_has_role(caller, (SELECT nspowner FROM pg_namespace WHERE nspname = 'sto'), 'USAGE')
    OR EXISTS (SELECT FROM sto.script_grants WHERE kind = wanted AND sto._sees_role(caller, role));

CREATE OR REPLACE FUNCTION sto._check_script_grants(caller oid, kind text, task jsonb) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._refuse('42501',
        format('task %L has no %s, so it is a %s script, which role %s may not run', task->>'name', lacks, needed, caller::regrole),
        format('Ask an administrator for: SELECT sto.grant_scripts(%L, %L)', needed, pg_get_userbyid(caller)))
    FROM (VALUES ('source', 'inputs', 'inputs'), ('target', 'into', 'output')) AS needs(needed, key, lacks)
    WHERE kind = 'script' AND coalesce(task->>key, '{}') = '{}' AND NOT sto._may_script(caller, needed);
END $$;

CREATE OR REPLACE FUNCTION sto._set_script_grant(ticket text, wanted text, grantee text, granted boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee_id oid;
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin');
    wanted := sto._choice('the kind of script', coalesce(wanted, ''), 'source', 'target');
    grantee_id := sto._role_named(grantee);
    DELETE FROM sto._script_grants WHERE kind = wanted AND role = grantee_id;
    INSERT INTO sto._script_grants SELECT wanted, grantee_id, grantee WHERE granted;
END $$;

CREATE OR REPLACE FUNCTION sto.grant_scripts(kind text, role text) RETURNS void
LANGUAGE sql RETURN sto._set_script_grant(sto._ticket(), kind, role, true);

CREATE OR REPLACE FUNCTION sto.revoke_scripts(kind text, role text) RETURNS void
LANGUAGE sql RETURN sto._set_script_grant(sto._ticket(), kind, role, false);
