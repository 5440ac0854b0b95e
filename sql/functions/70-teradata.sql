-- The functions that translated Teradata SQL calls.

-- The routing of hash_by: 32-export.sql gives each row this bucket, and the engine takes it modulo the AMPs.
CREATE OR REPLACE FUNCTION sto.hashrow(keys anyelement) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT pg_catalog.hash_record(keys)';

CREATE OR REPLACE FUNCTION sto.hashbucket(hash int DEFAULT -1) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN hash & 65535;

-- Only the engine knows how many AMPs a run has by default, so this asks a script, once a transaction.
CREATE OR REPLACE FUNCTION sto.amps() RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF coalesce(current_setting('sto._amps', true), '') = '' THEN
        PERFORM set_config('sto._amps', max(amps)::text, true)
        FROM sto.script(NULL, 'echo $STO_AMPS', 'amps int', file_path => '') AS answer(amps int);
    END IF;
    RETURN current_setting('sto._amps');
END $$;

CREATE OR REPLACE FUNCTION sto.hashamp(bucket int, amps int DEFAULT sto.amps()) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN bucket % amps;

-- The highest AMP's number.
CREATE OR REPLACE FUNCTION sto.hashamp() RETURNS int
LANGUAGE sql
RETURN sto.amps() - 1;

-- A value as Teradata compares it, for where the translator cannot know whether it is text.
CREATE OR REPLACE FUNCTION sto.comparable(value text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN upper(rtrim(value));

CREATE OR REPLACE FUNCTION sto.comparable(value anyelement) RETURNS anyelement
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT value';

-- A SET table has a unique index on this hash. An index on the columns would limit their number and size.
CREATE OR REPLACE FUNCTION sto.set_key(whole_row anyelement) RETURNS bytea
LANGUAGE sql IMMUTABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC'
AS $$ SELECT sha256(convert_to(sto._render(whole_row), 'UTF8')) $$;

-- Teradata rounds a DECIMAL's halves to the even digit, and PostgreSQL away from zero.
CREATE OR REPLACE FUNCTION sto.round_even(value numeric, digits int) RETURNS numeric
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN round(CASE WHEN abs(value * 10.0 ^ digits) % 2 = 0.5 THEN trunc(value, digits) ELSE value END, digits);

-- A date or time in ISO form, from text that is in ISO form or fits the pattern exactly. PostgreSQL's
-- casts would guess at 03/02/24, and to_date would make it the year 3.
CREATE OR REPLACE FUNCTION sto.iso_text(written text, pattern text) RETURNS text
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
    moment timestamptz;
BEGIN
    written := btrim(written);
    IF written ~ $re$^(\d{4}-\d\d-\d\d( |$)|\d\d:\d\d:\d\d)$re$ AND pattern NOT LIKE 'YYYY_DD%' THEN
        RETURN written;
    ELSIF pattern LIKE '%YY%' AND pattern NOT LIKE '%YYYY%' THEN
        PERFORM sto._refuse('22007', format('the century of %L is unknown', written), 'Write the year with four digits.');
    END IF;
    moment := to_timestamp(written, pattern);
    IF upper(to_char(moment, pattern)) <> upper(written) THEN
        PERFORM sto._refuse('22007', format('%L does not have the form %s', written, pattern),
            'Correct the value, or give the column or the CAST a FORMAT that fits.');
    END IF;
    RETURN to_char(moment, 'YYYY-MM-DD HH24:MI:SS.US');
END $$;

-- REDISTRIBUTE_FILE only has to check that the file exists, since every run reads the one stored copy.
CREATE OR REPLACE FUNCTION sto.check_installed(identifier text, schema text DEFAULT NULL) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    SELECT sto._refuse('ST102', format('no file %L is installed in schema %I', check_installed.identifier, wanted),
        'Give the identifier, not the file name. sto.files lists both.')
    FROM coalesce(check_installed.schema, (SELECT schema FROM sto._path_schemas(sto.file_path(), sto._current_role()) LIMIT 1)) AS wanted
    WHERE NOT EXISTS (SELECT FROM sto.files WHERE files.schema = wanted AND lower(files.identifier) = lower(check_installed.identifier));
END;

-- SHOW FILE: the text of an installed file, or the hex digits of a binary one.
CREATE OR REPLACE FUNCTION sto.show_file(identifier text, schema text DEFAULT NULL) RETURNS text
LANGUAGE sql
BEGIN ATOMIC
    SELECT sto.check_installed(identifier, schema);
    SELECT CASE WHEN is_binary THEN encode(content, 'hex') ELSE convert_from(content, 'UTF8') END FROM sto.files
    WHERE lower(files.identifier) = lower(show_file.identifier)
        AND files.schema = coalesce(show_file.schema, (SELECT schema FROM sto._path_schemas(sto.file_path(), sto._current_role()) LIMIT 1));
END;

-- The end of what the caller's scripts wrote to stderr, oldest line first, laid out as Teradata's scriptlog.
CREATE OR REPLACE FUNCTION sto.script_log() RETURNS SETOF text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s Vproc %s: %s', to_char(started_at, 'YYYY-MM-DD HH24:MI:SS'), amp, translate(line, E'\t\r', '  '))
    FROM sto._log_tail(NULL, 10000)
$$;
