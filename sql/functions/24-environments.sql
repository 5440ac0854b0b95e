-- Environments: named sets of Python packages.
--
-- A new one starts as a draft, with no pins. A run in a draft resolves and builds it, and prints the pins,
-- which are then stored. So any placement can make one, and none is stored that did not build.

-- The lines of a requirements file as pip reads them: joined, and without comments.
CREATE OR REPLACE FUNCTION sto._requirement_lines(requirements text) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(
    SELECT btrim(line, E' \t')
    FROM string_to_table(replace(regexp_replace(requirements, '(^|[ \t])#.*', '', 'gn'), E'\\\n', ' '), E'\n') AS line
    WHERE btrim(line, E' \t') <> '');

CREATE OR REPLACE VIEW sto.environments AS
SELECT name, python, lock, requirements, pins, auth, owner, created_at FROM sto._environments;

COMMENT ON VIEW sto.environments IS 'The named Python environments';
COMMENT ON COLUMN sto.environments.lock IS 'SHA-256 of the pins';
COMMENT ON COLUMN sto.environments.requirements IS 'As they were given';
COMMENT ON COLUMN sto.environments.pins IS 'The exact versions that the requirements were resolved to';
COMMENT ON COLUMN sto.environments.auth IS 'The authorization whose secrets and folders serve its builds';

CREATE OR REPLACE VIEW sto.environment_packages AS
SELECT name AS environment, parts[1] AS package, parts[2] AS version, parts[3] AS url,
    substring(split_part(line, '--hash=', 1) FROM ' ; (.*[^ ])') AS marker,
    ARRAY(SELECT (regexp_matches(line, '--hash=([^ ]+)', 'g'))[1]) AS hashes
FROM sto._environments, unnest(sto._requirement_lines(pins)) AS line,
    regexp_match(line, '^([A-Za-z0-9][^ =]*)(?:==([^ ]+)| @ ([^ ]+))') AS parts
WHERE parts IS NOT NULL;

COMMENT ON VIEW sto.environment_packages IS 'The packages that each environment pins';
COMMENT ON COLUMN sto.environment_packages.url IS 'For a package that is pinned to a URL, and not to a version';
COMMENT ON COLUMN sto.environment_packages.marker IS 'The package is installed only where this condition holds';

-- As the engine takes it.
CREATE OR REPLACE FUNCTION sto._environment(environment text) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored sto.environments;
BEGIN
    SELECT * INTO stored FROM sto.environments WHERE name = lower(environment);
    IF NOT FOUND THEN
        PERFORM sto._refuse('ST104', format('environment %L does not exist', environment),
            'sto.environments lists them. `stoperator env create` or sto.create_environment makes one.');
    END IF;
    RETURN jsonb_build_object(
        'name', stored.name, 'python', stored.python, 'pins', stored.pins,
        'requirements', array_to_string(sto._requirement_lines(stored.requirements), E'\n'));
END $$;

CREATE OR REPLACE FUNCTION sto._build_folder() RETURNS text
LANGUAGE sql STABLE
RETURN 'pgsql_tmp_stoperator/environments/' || (SELECT oid FROM pg_database WHERE datname = current_database());

-- What only the server's engine is told: where builds go, which to keep, and what this run's build may use.
CREATE OR REPLACE FUNCTION sto._builds(environment text) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object('folder', sto._build_folder(), 'locks', ARRAY(SELECT lock FROM sto._environments),
        'authorization', (SELECT to_jsonb(granted) FROM sto._environments AS stored
            JOIN sto._authorizations AS granted ON granted.name = stored.auth WHERE stored.name = lower(environment)));
END $$;

CREATE OR REPLACE FUNCTION sto._check_requirements(requirements text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The message leaves the line out, since errors are logged.
    IF regexp_replace(requirements, '[$][{][A-Z0-9_]+[}]@', '', 'g') ~* 'https?://[^/@[:space:]]+@' THEN
        PERFORM sto._refuse('ST106', 'a URL in the requirements holds a password or token, which every user could read',
            'Write https://user:${UV_INDEX_TOKEN}@host. Set that variable where scripts run, or as a secret of the authorization in auth.');
    END IF;
    PERFORM sto._refuse('ST106', format('the requirement %L names a file that an environment cannot follow', line),
        'Give the lines of the file in its place. For a project, build a wheel and give its absolute path or its URL.')
    FROM unnest(sto._requirement_lines(requirements)) AS line
    WHERE line ~ '^(-[rce]|--(requirement|constraint|editable)|[^-][^ ]*[.](txt|in)$)'
        OR line ~ '^([.~]|[^ /:]+(/|[.]whl$)|.*@ *(file:)?[.]|(-f|--find-links)[ =]*[^ =/$][^:]*$)';
END $$;

-- Gives the command that prints the draft's pins.
CREATE OR REPLACE FUNCTION sto._draft_environment(
    ticket text, environment text, given text, version text, granted text, replacing boolean
) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket, 'sto_admin');
BEGIN
    IF coalesce(environment, '') !~ '^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$' THEN
        PERFORM sto._refuse('ST001', format('an environment cannot be named %L', environment),
            'Use up to 63 letters, digits, dots, dashes and underscores, and start with a letter or a digit.');
    ELSIF version !~ '^3[.](9|[1-9][0-9])$' THEN
        PERFORM sto._refuse('ST001', format('python cannot be %L', version), 'Give a version of two parts, such as 3.12, from 3.9 on.');
    ELSIF given IS NULL THEN
        PERFORM sto._refuse('ST001', 'requirements cannot be NULL', 'Give the text of a requirements file, which may be empty.');
    ELSIF granted IS NOT NULL THEN
        PERFORM sto._authorization(granted);
    END IF;
    given := convert_from(sto._unix_text('requirements', convert_to(given, 'UTF8')), 'UTF8');
    PERFORM sto._check_requirements(given);
    INSERT INTO sto._environments (name, requirements, python, auth, owner)
    VALUES (lower(environment), given, version, lower(granted), pg_get_userbyid(caller))
    ON CONFLICT (name) DO UPDATE
    SET requirements = given, python = version, pins = NULL, lock = NULL, auth = excluded.auth, owner = excluded.owner, created_at = now()
    WHERE replacing;
    IF NOT FOUND THEN
        PERFORM sto._refuse('ST105', format('environment %L already exists', environment),
            'Pass replace => true, or --replace, to resolve it anew.');
    END IF;
    RETURN $command$: create environment; python3 -Ic 'import sys; print(open(sys.prefix + "/../pins.txt", "rb").read().hex())'$command$;
END $$;

-- Gives the lock.
CREATE OR REPLACE FUNCTION sto._lock_environment(ticket text, environment text, printed bytea) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    checksum text := encode(sha256(printed), 'hex');
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin');
    UPDATE sto._environments
    SET pins = convert_from(printed, 'UTF8'), lock = checksum,
        python = substring(convert_from(printed, 'UTF8') FROM '^# Python (3[.][0-9]+)')
    WHERE name = lower(environment) AND pins IS NULL;
    RETURN checksum;
END $$;

CREATE OR REPLACE FUNCTION sto._remove_environment(ticket text, environment text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket, 'sto_admin'), sto._environment(coalesce(environment, ''));
    DELETE FROM sto._environments WHERE name = lower(environment);
END $$;

CREATE OR REPLACE FUNCTION sto.create_environment(
    name text, requirements text, python text DEFAULT NULL, auth text DEFAULT NULL, replace boolean DEFAULT false
) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    command text := sto._draft_environment(sto._ticket(), name, requirements, python, auth, replace);
BEGIN
    RETURN sto._lock_environment(sto._ticket(), name, (
        SELECT * FROM sto.script_as(NULL::bytea, NULL, command,
            environment => name, amps => 1, file_path => '', start => 'cold', dialect => 'postgresql')));
EXCEPTION WHEN SQLSTATE 'ST504' THEN
    PERFORM sto._refuse(SQLSTATE, SQLERRM, 'Create the environment with `stoperator env create` or from Python, which resolve it on your machine.');
END $$;

CREATE OR REPLACE FUNCTION sto.remove_environment(name text) RETURNS void
LANGUAGE sql RETURN sto._remove_environment(sto._ticket(), name);
