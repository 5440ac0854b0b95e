import argparse
import os
from pathlib import Path

from domomagic import read_dataframe

parser = argparse.ArgumentParser()
parser.add_argument("--name", required=True, help="the file to write")
# The task's one write folder, as an absolute path.
path = Path(os.environ["STO_WRITE_FOLDERS"], parser.parse_args().name)

rows = read_dataframe()
# Under another name first, so that no reader finds half a file.
draft = path.with_name(f".{path.name}")
rows.to_csv(draft, index=False)
draft.replace(path)
print(f"wrote {len(rows)} rows to {path}")
