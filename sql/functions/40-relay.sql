-- Server placement: the definer functions that move bytes to and from the engine.
--
-- A run has a folder in the data directory, which holds its plan, chunks of its input, its output and the
-- engine's last reply. The folder's name comes from the backend and the caller, so nobody reaches another's run.
-- Base backups leave out whatever starts with pgsql_tmp.
--
-- A run that goes by chunks reaches the engine only through sto._open_run, sto._send_chunk, sto._ask, sto._read_output,
-- sto._is_running and sto._close_run. In worker placement, each of those turns to 47-loopback.sql instead.

CREATE OR REPLACE FUNCTION sto._run_folder(ticket text, run uuid) RETURNS text
LANGUAGE sql STABLE
RETURN format('pgsql_tmp_stoperator/runs/%s_%s_%s', pg_backend_pid(), sto._caller(ticket), run);

CREATE OR REPLACE FUNCTION sto._shell_word(word text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '''' || replace(word, '''', '''"''"''') || '''';

-- The Pythons that may serve this session, best first. Only the embedded server has several, which its owner's
-- programs list in a file. The setting is a key to that list, and never a part of a command.
CREATE OR REPLACE FUNCTION sto._pythons() RETURNS TABLE (python text, relay text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known jsonb := sto._read_file('stoperator_pythons.json');
    asked text := nullif(current_setting('sto.python', true), '');
BEGIN
    IF asked IS NULL OR known IS NULL THEN
        RETURN QUERY SELECT installed.python, installed.relay FROM sto._installation AS installed;
    END IF;
    RETURN QUERY SELECT entry->>'python', entry->>'relay' FROM jsonb_array_elements(known) AS entry
    WHERE asked IS NULL OR entry->>'key' = asked;
    IF NOT FOUND AND asked IS NOT NULL AND known IS NOT NULL THEN
        PERFORM sto._refuse('ST501', 'the Python that this session asks for is unknown here, or has been deleted',
            'Connect with the URL that stoperator server url prints in the environment that you want.');
    END IF;
END $$;

-- The shell command that is the relay, for the first Python that still exists. The last one is tried even if it
-- is missing, so that the shell says so. placement/server/shell_relays.py explains what comes before Python's start.
CREATE OR REPLACE FUNCTION sto._relay(ticket text, run uuid, action text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    request text := action || ' ' || sto._run_folder(ticket, run);
    command text := '';
    start text;
    program record;
BEGIN
    IF action !~ '^[a-z]+(:[0-9]+)?$' THEN
        PERFORM sto._refuse('42501', 'this is no action of a relay', 'Call the functions in the manual.');
    END IF;
    FOR program IN
        SELECT sto._shell_word(python) AS python, sto._shell_word(relay) AS relay,
            'pgsql_tmp_stoperator/' || left(encode(sha256(convert_to(python || ' ' || relay, 'UTF8')), 'hex'), 16) AS pipes
        FROM sto._pythons()
    LOOP
        start := format('exec %s -IS %s %s %1$s 4<&- 5<&-', program.python, program.relay, request);
        command := command || format(
            $sh$test -x %s && test -f %s && { test -p %s.requests && { trap 'exit 0' USR1; trap 'exit 1' ALRM; trap : WINCH; $sh$
                || 'exec %s 3<>%3$s.life 4<%3$s.life 3>&-; echo ${$} %5$s 1<>%3$s.requests; read end <&4; }; %6$s; }; ',
            program.python, program.relay, program.pipes,
            CASE WHEN action IN ('binary', 'text') THEN '5>&1' ELSE '5<&0' END, request, start);
    END LOOP;
    RETURN command || start;
END $$;

CREATE OR REPLACE FUNCTION sto._is_open(folder text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A client-only install has no right to look.
    IF (SELECT python IS NULL FROM sto._installation) THEN
        RETURN false;
    END IF;
    RETURN (pg_stat_file(folder, true)).isdir IS true;
END $$;

CREATE OR REPLACE FUNCTION sto._is_running(ticket text, run uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF sto._has_mailbox() THEN
        RETURN (sto._exchange(sto._caller(ticket), run, 'look', NULL)).reply;
    END IF;
    RETURN sto._is_open(sto._run_folder(ticket, run));
END $$;

CREATE OR REPLACE FUNCTION sto._refuse_lost_run(run uuid, evidence text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = 'ST501', MESSAGE = 'the engine could not start, or was stopped in mid-run',
        DETAIL = concat(evidence || E'\n', 'Run id: ', run),
        HINT = 'Try again. If it fails again, stoperator doctor finds the cause.',
        SCHEMA = 'sto', TABLE = 'runs', CONSTRAINT = run;
END $$;

-- A cursor's lines, for COPY. COPY takes no parameters, and a literal would show secrets in error messages.
CREATE OR REPLACE FUNCTION sto._drain(lines refcursor) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    line text;
BEGIN
    LOOP
        FETCH lines INTO line;
        EXIT WHEN NOT FOUND;
        RETURN NEXT line;
    END LOOP;
    CLOSE lines;
END $$;

CREATE OR REPLACE FUNCTION sto._require_engine() RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT python IS NULL FROM sto._installation) THEN
        PERFORM sto._refuse('ST504', 'this database has no engine, because stoperator was installed with --client-only',
            'Run the script from Python with placement="client", or with stoperator run --placement client.');
    END IF;
    PERFORM sto._pythons();
END $$;

CREATE OR REPLACE FUNCTION sto._open_run(ticket text, run uuid, request jsonb, shipped sto.shipped_file[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    caller oid := sto._caller(ticket);
    described jsonb;
    lines refcursor;
BEGIN
    IF run IS NULL THEN
        PERFORM sto._refuse('42501', 'a run needs an id', 'Call the functions in the manual.');
    ELSIF sto._has_mailbox() THEN
        PERFORM sto._open_on_worker(caller, run, request, shipped);
        RETURN;
    END IF;
    PERFORM sto._require_engine();
    described := sto._describe_files(shipped);
    OPEN lines SCROLL FOR SELECT * FROM sto._admit(caller, request, described, jsonb_build_object(
        'run_id', run, 'trusted', sto._may_run_programs(caller), 'bubblewrap', (SELECT bubblewrap FROM sto._installation),
        'shipped_cache', sto._shipped_cache(caller), 'uploads', sto._uploads(caller),
        'authorization', CASE WHEN request->>'auth' IS NOT NULL THEN sto._granted_authorization(caller, request->>'auth') END,
        'log', sto._log_folder(), 'builds', sto._builds(request->>'environment'), 'client_port', inet_client_port(),
        'hidden', string_to_array(current_setting('unix_socket_directories'), ',')
            || ARRAY[current_setting('config_file'), current_setting('hba_file'), current_setting('log_directory')]),
        'stoperator/files/', '{}');
    -- This runs the query, so that a refusal comes before there is a folder to leave behind.
    MOVE FIRST FROM lines;
    MOVE PRIOR FROM lines;
    EXECUTE format('COPY (SELECT WHERE false) TO PROGRAM %L', format('exec mkdir -p %s/chunks', sto._run_folder(ticket, run)));
    PERFORM sto._copy_to_file(format('SELECT sto._drain(%L)', lines), sto._run_folder(ticket, run) || '/plan', 'text');
    PERFORM sto._write_contents(sto._run_folder(ticket, run), sto._shipped_cache(caller), shipped, described);
END $$;

-- Text that the database cannot hold, such as NUL, stays as \u escapes.
CREATE OR REPLACE FUNCTION sto._parse_json(ascii text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF getdatabaseencoding() = 'UTF8' AND strpos(ascii, E'\\u') = 0 THEN
        RETURN ascii;
    END IF;
    BEGIN
        RETURN ascii::jsonb;
    EXCEPTION WHEN untranslatable_character OR feature_not_supported OR invalid_text_representation THEN
        RETURN regexp_replace(ascii, $re$(\\\\)|(\\)(u)$re$, $re$\1\2\2\3$re$, 'g');
    END;
END $$;

CREATE OR REPLACE FUNCTION sto._read_file(path text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN convert_from(pg_read_binary_file(path, 0, (pg_stat_file(path, true)).size + 1048576, true), 'SQL_ASCII');
END $$;

-- Sends the engine a message, if there is an action, and gives its latest reply.
CREATE OR REPLACE FUNCTION sto._ask(ticket text, run uuid, action text, message jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    folder text := sto._run_folder(ticket, run);
BEGIN
    IF sto._has_mailbox() THEN
        RETURN (sto._exchange(sto._caller(ticket), run,
            sto._choice('action', action, 'doubts', 'columns', 'wait', 'abort'), convert_to(message::text, 'UTF8'))).reply;
    ELSIF NOT sto._is_open(folder) THEN
        PERFORM sto._refuse_lost_run(run, NULL);
    ELSIF action IS NOT NULL THEN
        EXECUTE format('COPY (SELECT %L) TO PROGRAM %L',
            encode(convert_to(message::text, 'UTF8'), 'hex'),
            sto._relay(ticket, run, sto._choice('action', action, 'chunks', 'doubts', 'columns', 'wait', 'abort')));
    END IF;
    RETURN sto._parse_json(sto._read_file(folder || '/reply'));
END $$;

CREATE OR REPLACE FUNCTION sto._read_output(ticket text, run uuid, start bigint, stop bigint) RETURNS bytea
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF sto._has_mailbox() THEN
        RETURN sto._read_from_worker(sto._caller(ticket), run, start, stop);
    END IF;
    RETURN pg_read_binary_file(sto._run_folder(ticket, run) || '/output', start, stop - start, false);
END $$;

-- An engine that cannot write cannot say so either. This tells whether any of its folders has under a megabyte of room.
CREATE OR REPLACE FUNCTION sto._is_disk_full(ticket text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._caller(ticket);
    IF NOT sto._is_open('.') THEN
        RETURN false;
    END IF;
    COPY (SELECT WHERE false) TO PROGRAM
        'df -Pk . stoperator pgsql_tmp_stoperator pgsql_tmp_stoperator/runs 2>/dev/null | grep -Eq " [0-9]{1,3} +[0-9]+% "';
    RETURN true;
EXCEPTION WHEN external_routine_exception THEN
    RETURN false;
END $$;

-- Gives the engine's last reply, or NULL if the run is gone. Removing the folder tells the engine that the caller is done.
CREATE OR REPLACE FUNCTION sto._close_run(ticket text, run uuid) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    folder text := sto._run_folder(ticket, run);
    reply jsonb;
BEGIN
    IF sto._has_mailbox() THEN
        RETURN sto._close_on_worker(sto._caller(ticket), run);
    ELSIF sto._is_open(folder) THEN
        reply := sto._parse_json(sto._read_file(folder || '/reply'));
        -- After a cancel the engine may still be writing there. It removes whatever it adds later.
        EXECUTE format('COPY (SELECT WHERE false) TO PROGRAM %L', format('rm -rf %s || rm -rf %1$s || true', folder));
    END IF;
    RETURN reply;
END $$;
