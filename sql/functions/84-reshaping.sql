-- Gives a table other columns in place, so that it keeps its grants, indexes, triggers and views.
-- All of this runs with the caller's rights.

-- The views that use these columns, and the views on those. A view is deeper than any that it reads.
CREATE OR REPLACE FUNCTION sto._dependent_views(relation oid, columns smallint[]) RETURNS TABLE (view_id oid, depth int)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE reached (id, steps) AS (
        SELECT relation, 0
        UNION
        SELECT ev_class, steps + 1 FROM reached
        JOIN pg_depend ON (classid, refclassid, refobjid) = ('pg_rewrite'::regclass, 'pg_class'::regclass, id)
        JOIN pg_rewrite ON pg_rewrite.oid = objid
        WHERE rulename = '_RETURN' AND ev_class <> id AND (steps > 0 OR refobjsubid = ANY (columns)) AND steps < 100
    )
    SELECT id, max(steps) FROM reached WHERE steps > 0 GROUP BY id;
END $$;

CREATE OR REPLACE FUNCTION sto._grant_statements(acl aclitem[], columns text, relation text) RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, relation,
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
    FROM aclexplode(acl));

-- What makes a view again as it is: first the CREATE, then all that hangs on it.
CREATE OR REPLACE FUNCTION sto._view_statements(view_id oid) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3 SET DateStyle = 'ISO' AS $$
DECLARE
    name text := view_id::regclass;
    entry pg_class := (SELECT pg_class FROM pg_class WHERE oid = view_id);
    kind text := CASE entry.relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END;
BEGIN
    RETURN ARRAY[
        -- A materialized view is filled by REFRESH, which runs its query as its owner.
        format('CREATE %s %s %s AS %s %s', kind, name, 'WITH (' || array_to_string(entry.reloptions, ', ') || ')',
            rtrim(pg_get_viewdef(view_id), ';'), CASE entry.relkind WHEN 'm' THEN 'WITH NO DATA' END),
        format('ALTER %s %s OWNER TO %s', kind, name, entry.relowner::regrole),
        format('SELECT sto._revoke_all(%L)', name),
        format('COMMENT ON %s %s IS %L', kind, name, obj_description(view_id, 'pg_class'))]
    || sto._grant_statements(coalesce(entry.relacl, acldefault('r', entry.relowner)), '', name)
    || ARRAY(
        SELECT unnest(sto._grant_statements(attacl, format('(%I)', attname), name)
            || format('COMMENT ON COLUMN %s.%I IS %L', name, attname, col_description(view_id, attnum)))
        FROM pg_attribute WHERE attrelid = view_id AND attnum > 0)
    || ARRAY(
        SELECT format('ALTER VIEW %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, adrelid))
        FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE adrelid = view_id
        UNION ALL SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = view_id
        UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = view_id
        UNION ALL SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = view_id AND rulename <> '_RETURN'
        UNION ALL SELECT 'REFRESH MATERIALIZED VIEW ' || name WHERE entry.relkind = 'm' AND entry.relispopulated);
END $$;

-- Default privileges may have given a new view to roles that the old one was closed to.
CREATE OR REPLACE FUNCTION sto._revoke_all(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('REVOKE ALL ON %s FROM PUBLIC %s', relation, (
        SELECT string_agg(', ' || grantee::regrole, '') FROM pg_class, aclexplode(relacl) WHERE oid = relation AND grantee <> 0));
END $$;

-- The columns of a table that a task writes, numbered from 1. Beside a `model`, one that fills itself counts only if that has it.
CREATE OR REPLACE FUNCTION sto._stored_columns(relation oid, model oid DEFAULT NULL)
RETURNS TABLE (n bigint, attnum smallint, name name, type text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT row_number() OVER (ORDER BY attnum), attnum, attname, format_type(atttypid, atttypmod)
    FROM pg_attribute
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = '' AND (
        model IS NULL OR NOT (atthasdef OR attidentity <> '')
        OR attname IN (SELECT given.attname FROM pg_attribute AS given WHERE given.attrelid = model));
END;

-- Empties `relation` and gives it the columns of `model`. Gives {view, statements} for each view that had to go,
-- to be made again once the table is filled.
CREATE OR REPLACE FUNCTION sto._reshape(relation regclass, model regclass) RETURNS TABLE (view_name text, statements text[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    first_moved bigint;
    changes text;
    changed smallint[];
    drops text[];
    statement text;
BEGIN
    PERFORM sto._refuse('ST006', format('the task writes %I, which is a generated column of %s', name, relation), 'Leave it out.')
    FROM sto._stored_columns(model) JOIN pg_attribute ON (attrelid, attname) = (relation, name) WHERE attgenerated <> '';
    EXECUTE format('TRUNCATE %s', relation);
    -- A column moves by being dropped and added, so the order stays as it is if that would lose anything.
    SELECT min(n) INTO first_moved FROM (
        SELECT new.n, old.n IS NULL OR old.n < max(old.n) OVER (ORDER BY new.n) AS is_moved
        FROM sto._stored_columns(model) AS new LEFT JOIN sto._stored_columns(relation, model) AS old USING (name)) AS placed
    WHERE is_moved;
    IF EXISTS (
        SELECT FROM sto._stored_columns(model) AS new JOIN pg_attribute AS old ON (attrelid, attname) = (relation, name)
        WHERE n >= first_moved AND (attnotnull OR attacl IS NOT NULL OR col_description(relation, old.attnum) IS NOT NULL
            OR EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, relation, old.attnum))))
    THEN
        first_moved := NULL;
    END IF;

    SELECT array_agg(old.attnum), string_agg(CASE
            WHEN new.n IS NULL THEN format('DROP %I', name)
            WHEN old.n IS NULL THEN format('ADD %I %s', name, new.type)
            WHEN new.n >= first_moved THEN format('DROP %1$I, ADD %1$I %s', name, new.type)
            ELSE format('ALTER %I TYPE %s USING NULL', name, new.type) END, ', ' ORDER BY new.n)
    INTO changed, changes
    FROM sto._stored_columns(relation, model) AS old FULL JOIN sto._stored_columns(model) AS new USING (name)
    WHERE old.type IS DISTINCT FROM new.type OR new.n >= first_moved;

    PERFORM sto._refuse('ST006', format('the columns of %s have changed, and its view %s belongs to %s', relation, view_id::regclass, relowner::regrole),
        'Cast the columns to the types that they had, or have the view''s owner drop it and make it again afterwards.')
    FROM sto._dependent_views(relation, changed) JOIN pg_class ON oid = view_id WHERE NOT pg_has_role(relowner, 'USAGE');
    RETURN QUERY SELECT view_id::regclass::text, sto._view_statements(view_id) FROM sto._dependent_views(relation, changed) ORDER BY depth;
    drops := ARRAY(
        SELECT format('DROP %s VIEW %s', CASE relkind WHEN 'm' THEN 'MATERIALIZED' END, view_id::regclass)
        FROM sto._dependent_views(relation, changed) JOIN pg_class ON oid = view_id ORDER BY depth DESC);
    FOREACH statement IN ARRAY array_remove(drops || ('ALTER TABLE ' || relation || ' ' || changes), NULL) LOOP
        EXECUTE statement;
    END LOOP;
END $$;
