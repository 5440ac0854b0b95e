-- The engine's output as typed rows. It is COPY text, and is converted with the caller's rights.

-- Each line gets a last tab, so that none is empty.
CREATE OR REPLACE FUNCTION sto._chunk_text(chunk bytea) RETURNS text
LANGUAGE sql STABLE
RETURN replace(convert_from(chunk, 'UTF8'), E'\n', E'\t\n');

-- The engine writes a backslash as \134, so every backslash starts an escape.
CREATE OR REPLACE FUNCTION sto._unescape(field text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(replace(field, E'\\t', E'\t'), E'\\n', E'\n'), E'\\r', E'\r'), E'\\134', E'\\');

CREATE OR REPLACE FUNCTION sto._conversion(field text, col jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF col->>'kind' IN ('text', 'bytea', 'dates') THEN
        field := format('sto._unescape(%s)', field);
    END IF;
    RETURN format(CASE WHEN (col->'cast_truncates')::boolean
        THEN '(SELECT v FROM pg_catalog.jsonb_to_record(pg_catalog.jsonb_object(''{v}'', ARRAY[%s])) AS parsed(v %s))'
        ELSE 'CAST(%s AS %s)' END, field, col->>'type');
END $$;

-- The typed rows of the chunks that a query gives.
CREATE OR REPLACE FUNCTION sto._parse_query(plan jsonb, chunks text) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN format($query$
        SELECT %s FROM (
            SELECT pg_catalog.string_to_array(line, E'\t', %L) AS fields
            FROM (SELECT pg_catalog.string_to_table(chunk, E'\n') AS line FROM (%s) AS chunks(chunk)) AS lines
            WHERE line <> '' OFFSET 0) AS split $query$,
        (SELECT string_agg(format('%s AS %I', sto._conversion(format('fields[%s]', n), col), col->>'name'), ', ')
            FROM jsonb_array_elements(plan->'request'->'output') WITH ORDINALITY AS listed(col, n)),
        plan->>'null', chunks);
END $$;

-- The first value in a chunk that PostgreSQL refuses, as {row, column, reason}, else NULL. This is
-- tried only after a load has failed, because COPY says where only in translated prose.
CREATE OR REPLACE FUNCTION sto._find_bad_value(plan jsonb, chunk bytea) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Escaped, because the database's encoding may lack a character.
    lines text[] := string_to_array(left(encode(chunk, 'escape'), -1), E'\n');
    -- The lines before `low` are good, and one of those up to `high` is not, unless all are.
    low int := 1;
    high int := cardinality(lines);
    middle int := high;
    col jsonb;
    n int;
BEGIN
    LOOP
        BEGIN
            PERFORM sto._execute(plan->>'search_path',
                sto._parse_query(plan, format('SELECT %L::pg_catalog.text',
                    sto._chunk_text(decode(array_to_string(lines[low:middle], E'\n') || E'\n', 'escape')))));
            low := middle + 1;
        EXCEPTION WHEN OTHERS THEN
            high := middle;
        END;
        EXIT WHEN low >= high;
        middle := (low + high) / 2;
    END LOOP;
    FOR col, n IN SELECT * FROM jsonb_array_elements(plan->'request'->'output') WITH ORDINALITY WHERE low = high LOOP
        BEGIN
            PERFORM sto._execute(plan->>'search_path', 'SELECT ' || sto._conversion(format('%L::pg_catalog.text',
                nullif(convert_from(decode(split_part(lines[low], E'\t', n), 'escape'), 'UTF8'), plan->>'null')), col));
        EXCEPTION WHEN OTHERS THEN
            RETURN jsonb_build_object('row', low - 1, 'column', n - 1, 'reason', SQLERRM);
        END;
    END LOOP;
    RETURN NULL;
END $$;

-- Whether a load's error can be about a value, and not about the target's own rules.
CREATE OR REPLACE FUNCTION sto._may_be_bad_value(code text, datatype text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN left(code, 2) IN ('22', '42', '3F', '54') OR coalesce(datatype, '') <> '';
