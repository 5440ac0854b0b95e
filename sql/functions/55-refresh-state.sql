-- The state of refreshed tables. Whoever may read and rewrite a table may do the same to its state.

CREATE OR REPLACE FUNCTION sto._check_refresher(ticket text, target oid) RETURNS void
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller oid := sto._caller(ticket);
BEGIN
    IF (SELECT bool_and(has_table_privilege(caller, target, needed)) FROM unnest('{SELECT,INSERT,DELETE}'::text[]) AS needed) IS NOT true THEN
        PERFORM sto._refuse('42501', format('permission denied to refresh %s', target::regclass),
            format('Ask its owner for: GRANT SELECT, INSERT, DELETE ON %s TO %s', target::regclass, caller::regrole));
    END IF;
END $$;

CREATE OR REPLACE VIEW sto._named_refreshes AS
SELECT stored.*, (
    SELECT pg_class.oid FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE (nspname, relname) = (schema_name::name, table_name::name)) AS named
FROM sto._refreshes AS stored;

-- Finds or starts a table's state, and gives its facts. Under REPEATABLE READ, the UPDATE is what notices a refresh
-- that the snapshot does not show.
CREATE OR REPLACE FUNCTION sto._claim_refresh(ticket text, target oid) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text[] := parse_ident(sto._relation_name(target));
    found_state record;
BEGIN
    PERFORM sto._check_refresher(ticket, target);
    SELECT id, relation, facts INTO found_state FROM sto._named_refreshes
    WHERE named = target OR (named IS NULL AND relation = target) ORDER BY relation = target DESC, named LIMIT 1;
    -- The state of dropped tables. Another session may be using a row, if its table is newer than our snapshot.
    WITH dropped AS (
        DELETE FROM sto._refreshes WHERE id IN (
            SELECT id FROM sto._refreshes WHERE id IN (
                SELECT id FROM sto._named_refreshes WHERE named IS NULL AND pg_table_is_visible(relation) IS NULL)
            FOR UPDATE SKIP LOCKED) AND sto._is_read_committed()
        RETURNING id)
    DELETE FROM sto._refreshed_keys WHERE refresh_id = ANY (ARRAY(TABLE dropped));
    INSERT INTO sto._refreshes (id, schema_name, table_name, relation)
    VALUES (coalesce(found_state.id, gen_random_uuid()), name[1], name[2], target)
    ON CONFLICT (id) DO UPDATE SET (schema_name, table_name, relation) = (name[1], name[2], target)
    RETURNING id INTO found_state.id;
    RETURN coalesce(found_state.facts, '{}') || jsonb_build_object('id', found_state.id, 'is_same_table', found_state.relation = target,
        'last_number', (SELECT coalesce(max(number), 0) FROM sto._refreshed_keys WHERE refresh_id = found_state.id));
END $$;

CREATE OR REPLACE FUNCTION sto._check_refresh(ticket text, refresh uuid) RETURNS void
LANGUAGE sql STABLE PARALLEL RESTRICTED
RETURN sto._check_refresher(ticket, (SELECT relation FROM sto._refreshes WHERE id = refresh));

CREATE OR REPLACE FUNCTION sto._save_refresh(ticket text, refresh uuid, changes jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._check_refresh(ticket, refresh);
    UPDATE sto._refreshes SET facts = facts || changes WHERE id = refresh;
END $$;

CREATE OR REPLACE FUNCTION sto._stored_keys(ticket text, refresh uuid) RETURNS SETOF sto._refreshed_keys
LANGUAGE sql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT sto._check_refresh(ticket, refresh);
    SELECT * FROM sto._refreshed_keys WHERE refresh_id = refresh;
$$;

-- The sums over all keys. `input` is NULL if any key's is.
CREATE OR REPLACE FUNCTION sto._stored_totals(
    ticket text, refresh uuid, OUT keys bigint, OUT input numeric, OUT output numeric, OUT row_count numeric
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT sto._check_refresh(ticket, refresh);
    SELECT count(*), CASE count(input) WHEN count(*) THEN sum(input) END, sum(output), coalesce(sum(row_count), 0)
    FROM sto._refreshed_keys WHERE refresh_id = refresh;
$$;

CREATE OR REPLACE FUNCTION sto._store_keys(ticket text, refresh uuid, keys sto._refreshed_keys[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM sto._check_refresh(ticket, refresh);
    INSERT INTO sto._refreshed_keys SELECT refresh, number, key_hash, input, output, row_count, failures FROM unnest(keys)
    ON CONFLICT (refresh_id, number) DO UPDATE SET (key_hash, input, output, row_count, failures)
        = (excluded.key_hash, excluded.input, excluded.output, excluded.row_count, excluded.failures);
END $$;

-- A plan from when the table was small would compare each of its rows with each of the numbers. The range keeps the
-- index in use even while the statistics are that old.
CREATE OR REPLACE FUNCTION sto._forget_keys(ticket text, refresh uuid, numbers bigint[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    lowest bigint := (SELECT min(number) FROM unnest(numbers) AS number);
    highest bigint := (SELECT max(number) FROM unnest(numbers) AS number);
BEGIN
    PERFORM sto._check_refresh(ticket, refresh);
    DELETE FROM sto._refreshed_keys WHERE refresh_id = refresh AND number BETWEEN lowest AND highest AND number = ANY (numbers);
END $$;
