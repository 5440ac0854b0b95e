-- Authorizations: named grants that widen a script's confinement.

CREATE OR REPLACE VIEW sto._valid_grants AS
SELECT name, role::oid, role_name
FROM sto._authorization_grants JOIN pg_roles ON oid = role AND rolname = role_name;

CREATE OR REPLACE VIEW sto.authorizations WITH (security_barrier) AS
SELECT name, network, read_folders, write_folders, ARRAY(SELECT jsonb_object_keys(secrets)) AS secret_names, limits,
    ARRAY(SELECT role_name FROM sto._valid_grants AS grants WHERE grants.name = auth.name ORDER BY 1) AS granted_to
FROM sto._authorizations AS auth
WHERE EXISTS (SELECT FROM sto._valid_grants AS grants WHERE grants.name = auth.name AND pg_has_role(role, 'USAGE'))
    OR pg_has_role(coalesce(to_regrole('sto_admin'), 0)::oid, 'USAGE');

COMMENT ON VIEW sto.authorizations IS 'The authorizations that you may name in a call''s auth';
COMMENT ON COLUMN sto.authorizations.secret_names IS 'The environment variables that a script gets';
COMMENT ON COLUMN sto.authorizations.limits IS 'These take the place of those in sto.limits';

CREATE OR REPLACE FUNCTION sto._authorization(auth text) RETURNS sto._authorizations
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored sto._authorizations;
BEGIN
    SELECT * INTO stored FROM sto._authorizations WHERE name = lower(auth);
    IF NOT FOUND THEN
        PERFORM sto._refuse('ST104', format('authorization %L does not exist', auth),
            'sto.authorizations lists those that you may use; sto.create_authorization makes one.');
    END IF;
    RETURN stored;
END $$;

CREATE OR REPLACE FUNCTION sto._granted_authorization(caller oid, auth text) RETURNS sto._authorizations
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored sto._authorizations := sto._authorization(auth);
BEGIN
    IF NOT EXISTS (SELECT FROM sto._valid_grants WHERE name = stored.name AND pg_has_role(caller, role, 'USAGE'))
        AND NOT (SELECT rolsuper FROM pg_roles WHERE oid = caller)
    THEN
        PERFORM sto._refuse('42501', format('permission denied for authorization %L', auth),
            format('Ask an administrator for: SELECT sto.grant_authorization(%L, %L)', auth, pg_get_userbyid(caller)));
    END IF;
    RETURN stored;
END $$;

CREATE OR REPLACE FUNCTION sto._store_authorization(
    ticket text, auth text, network boolean, read_folders text[], write_folders text[], secrets jsonb, limits jsonb,
    replacing boolean, publish_secrets boolean
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin');
    IF num_nulls(auth, network, read_folders, write_folders, secrets, limits) > 0 THEN
        PERFORM sto._refuse('ST001', 'no part of an authorization can be NULL', 'Leave out what you do not need.');
    ELSIF EXISTS (SELECT FROM unnest(read_folders || write_folders) AS folder WHERE coalesce(folder, '') NOT LIKE '/_%') THEN
        PERFORM sto._refuse('ST001', 'an authorization''s folders must be absolute paths below /',
            'For example: read_folders => ARRAY[''/srv/models''].');
    ELSIF jsonb_typeof(secrets) <> 'object' OR jsonb_typeof(limits) <> 'object' THEN
        PERFORM sto._refuse('ST001', 'secrets and limits must be JSON objects',
            'For example: secrets => ''{"API_KEY": "..."}'', limits => ''{"memory": "8GB"}''.');
    ELSIF EXISTS (SELECT FROM jsonb_each(secrets) WHERE key !~ '^[A-Za-z_][A-Za-z0-9_]*$' OR jsonb_typeof(value) <> 'string') THEN
        PERFORM sto._refuse('ST001', 'each secret must be a string, named as an environment variable',
            'For example: secrets => ''{"API_KEY": "..."}''.');
    ELSIF limits ?| '{total_amps, total_memory}' THEN
        PERFORM sto._refuse('ST001', 'an authorization cannot change total_amps or total_memory',
            'All calls share them: use sto.set_limit.');
    ELSIF limits ?| '{file, project, retention, run_log}' THEN
        PERFORM sto._refuse('ST001', 'an authorization cannot change the file, project, retention or run_log limit',
            'They hold for the whole database: use sto.set_limit.');
    ELSIF sto._has_mailbox() AND secrets <> sto._without_secrets(jsonb_build_object('secrets', secrets))->'secrets' THEN
        PERFORM sto._refuse('ST001', 'workers run this database''s scripts, and a secret stays on their machines',
            'Give only its name, as in secrets => ''{"API_KEY": ""}''. Export it there, and start the worker with --secret API_KEY.');
    ELSIF secrets <> '{}' AND publish_secrets IS NOT true AND NOT sto._has_mailbox()
        AND EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = 'sto' AND tablename = '_authorizations')
    THEN
        PERFORM sto._refuse('ST001', 'a publication includes stoperator''s tables, and would send these secrets to its subscribers',
            'Have it list only your own tables, or pass publish_secrets => true.');
    END IF;
    INSERT INTO sto._authorizations
    SELECT lower(auth), network, read_folders, write_folders, secrets,
        coalesce(jsonb_object_agg(key, sto._limit_value(key, value)) FILTER (WHERE value IS NOT NULL), '{}')
    FROM jsonb_each_text(limits)
    ON CONFLICT (name) DO UPDATE
    SET network = excluded.network, read_folders = excluded.read_folders, write_folders = excluded.write_folders,
        secrets = excluded.secrets, limits = excluded.limits
    WHERE replacing;
    IF NOT FOUND THEN
        PERFORM sto._refuse('ST105', format('authorization %L already exists', auth),
            'Pass replace => true, which keeps its grants.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sto._drop_authorization(ticket text, auth text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin'), sto._authorization(auth);
    DELETE FROM sto._authorizations WHERE name = lower(auth);
END $$;

CREATE OR REPLACE FUNCTION sto._set_grant(ticket text, auth text, grantee text, granted boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee_id oid;
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin'), sto._authorization(auth);
    grantee_id := sto._role_named(grantee);
    DELETE FROM sto._authorization_grants WHERE name = lower(auth) AND role = grantee_id;
    INSERT INTO sto._authorization_grants SELECT lower(auth), grantee_id, grantee WHERE granted;
END $$;

CREATE OR REPLACE FUNCTION sto.create_authorization(
    name text, network boolean DEFAULT false, read_folders text[] DEFAULT '{}', write_folders text[] DEFAULT '{}',
    secrets jsonb DEFAULT '{}', limits jsonb DEFAULT '{}', replace boolean DEFAULT false, publish_secrets boolean DEFAULT false
) RETURNS void
LANGUAGE sql
RETURN sto._store_authorization(sto._ticket(), name, network, read_folders, write_folders, secrets, limits, replace, publish_secrets);

CREATE OR REPLACE FUNCTION sto.drop_authorization(name text) RETURNS void
LANGUAGE sql RETURN sto._drop_authorization(sto._ticket(), name);

CREATE OR REPLACE FUNCTION sto.grant_authorization(name text, role text) RETURNS void
LANGUAGE sql RETURN sto._set_grant(sto._ticket(), name, role, true);

CREATE OR REPLACE FUNCTION sto.revoke_authorization(name text, role text) RETURNS void
LANGUAGE sql RETURN sto._set_grant(sto._ticket(), name, role, false);
