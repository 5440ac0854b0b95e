"""The statements that make a view again as it is, with all that hangs on it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from stoperator.db.connection import Connection
from stoperator.db.settings import EXACT_TEXT, settings

# Under these, a definition names every schema and means the same when it is read back.
_EXACT_NAMES = {"search_path": "pg_catalog, pg_temp", **EXACT_TEXT}

_RELATION = """
    SELECT pg_class.*, format('%%s.%%I', relnamespace::regnamespace, relname) AS name,
        CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END AS kind,
        'WITH (' || array_to_string(reloptions, ', ') || ')' AS options
    FROM pg_class WHERE oid = %(id)s"""

# A materialized view is filled by REFRESH, which runs its query as its owner.
_CREATE_VIEW = f"""
    SELECT name, kind, format('CREATE %%s %%s %%s AS %%s %%s', kind, name, options,
        rtrim(pg_get_viewdef(oid), ';'), CASE relkind WHEN 'm' THEN 'WITH NO DATA' END)
    FROM ({_RELATION}) AS relation"""

_ATTACHED = f"""
    WITH relation AS ({_RELATION}),
    columns AS (SELECT * FROM pg_attribute WHERE attrelid = %(id)s AND attnum > 0 AND NOT attisdropped)
    SELECT statement FROM relation, LATERAL (
        SELECT 1, format('ALTER %%s %%s OWNER TO %%s', kind, name, relowner::regrole)
        -- Default privileges may give the new one to roles that the old one was closed to.
        UNION ALL SELECT 2, format('REVOKE ALL ON %%s FROM PUBLIC, %%s', name, relowner::regrole)
        UNION ALL SELECT 2, format('REVOKE ALL ON %%s FROM %%s', name, grantee::regrole)
            FROM pg_default_acl, aclexplode(defaclacl) WHERE grantee <> 0
        UNION ALL SELECT 3, format('GRANT %%s %%s ON %%s TO %%s %%s', privilege_type, part, name,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
            FROM (SELECT '', coalesce(relacl, acldefault('r', relowner))
                UNION ALL SELECT format('(%%I)', attname), attacl FROM columns) AS rights (part, acl), aclexplode(acl)
        UNION ALL SELECT 4, format('ALTER %%s %%s ALTER %%I SET DEFAULT %%s',
                kind, name, attname, pg_get_expr(adbin, adrelid))
            FROM pg_attrdef JOIN columns ON (attrelid, attnum) = (adrelid, adnum) WHERE relkind = 'v'
        UNION ALL SELECT 5, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = relation.oid
        UNION ALL SELECT 6, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = relation.oid AND NOT tgisinternal
        UNION ALL SELECT 6, pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = relation.oid AND rulename <> '_RETURN'
        UNION ALL SELECT 8, format('COMMENT ON %%s %%s IS %%L', type, identity, description)
            FROM pg_description, pg_identify_object(classoid, objoid, 0)
            WHERE (classoid, objoid, objsubid) = ('pg_class'::regclass, relation.oid, 0)
        UNION ALL SELECT 8, format('COMMENT ON COLUMN %%s.%%I IS %%L', name, attname, comment)
            FROM columns, col_description(attrelid, attnum) AS comment WHERE comment IS NOT NULL
        UNION ALL SELECT 9, 'REFRESH MATERIALIZED VIEW ' || name WHERE relkind = 'm' AND relispopulated
    ) AS attached (step, statement)
    ORDER BY step"""


class Definition(NamedTuple):
    name: str
    drop: str
    statements: list[str]


def view_definition(connection: Connection, view_id: int) -> Definition:
    with settings(connection, _EXACT_NAMES):
        [(name, kind, create)] = connection.execute(_CREATE_VIEW, {"id": view_id})
        attached = [statement for (statement,) in connection.execute(_ATTACHED, {"id": view_id})]
    return Definition(name, f"DROP {kind} {name}", [create, *attached])


def define(connection: Connection, statements: Iterable[str]) -> None:
    with settings(connection, _EXACT_NAMES):
        for statement in statements:
            connection.execute(statement)
