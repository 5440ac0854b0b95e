"""The connection that everything here works on."""

from typing import Any

import psycopg

Connection = psycopg.Connection[Any]
