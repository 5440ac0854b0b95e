import argparse

import pandas as pd
from domomagic import read_dataframe, write_dataframe

parser = argparse.ArgumentParser()
parser.add_argument("--cutoff", type=float, default=2.0, help="how many standard deviations are unusual")
cutoff = parser.parse_args().cutoff

sales = read_dataframe()
usual = sales.join(pd.read_pickle("project/model.pickle"), on="store")
sales["score"] = (sales["amount"] - usual["mean"]) / usual["std"]
sales["is_unusual"] = sales["score"].abs() > cutoff
print(sales["is_unusual"].sum(), "of", len(sales), "sales are unusual")
write_dataframe(sales)
