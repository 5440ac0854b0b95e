"""pandas over ADBC, the fastest way we know between PostgreSQL and a DataFrame without stoperator."""

import adbc_driver_postgresql.dbapi as driver
import pandas as pd
import pyarrow as pa


def read(url: str, table: str) -> pd.DataFrame:
    with driver.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {table}")
        rows = cursor.fetch_arrow_table()
    # ADBC's numeric is an extension type, for which pandas would make an object a row.
    plain = [
        pa.chunked_array(getattr(chunk, "storage", chunk) for chunk in column.chunks)
        for column in rows.columns
    ]
    return pa.table(plain, rows.column_names).to_pandas()


def write(url: str, frame: pd.DataFrame) -> None:
    with driver.connect(url) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("result", pa.Table.from_pandas(frame, preserve_index=False))
        connection.commit()
