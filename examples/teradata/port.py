"""A teradataml program, ported. The three lines that changed have comments."""

from collections import OrderedDict
from pathlib import Path

import pandas as pd

from stoperator import (  # Was: from teradataml, with the types from teradatasqlalchemy.
    INTEGER,
    VARCHAR,
    DataFrame,
    Script,
    copy_to_sql,
    create_context,
    db_drop_table,
    execute_sql,
    remove_context,
)

create_context()  # Was: create_context(host=..., username=..., password=...)
execute_sql("SET SESSION SEARCHUIFDBPATH = public;")  # A Teradata database is a schema here.

times = ["2024-03-01 09:00", "2024-03-01 14:00", "2024-03-01 09:10", "2024-03-01 09:05"]
clicks = pd.DataFrame({"customer": ["ann", "ann", "ann", "bob"], "clicked_at": pd.to_datetime(times)})
copy_to_sql(clicks, table_name="example_clicks", if_exists="replace")

script = Script(
    data=DataFrame("example_clicks"),
    script_name="visits.py",
    files_local_path=str(Path(__file__).parent),
    script_command="tdpython3 ./public/visits.py",
    data_partition_column="customer",
    data_order_column="clicked_at",
    returns=OrderedDict([("customer", VARCHAR(20)), ("visits", INTEGER())]),
)
script.install_file(file_identifier="visits", file_name="visits.py", is_binary=False)
print(script.execute_script().sort("customer").to_pandas())

script.remove_file(file_identifier="visits", force_remove=True)
db_drop_table("example_clicks")
remove_context()
