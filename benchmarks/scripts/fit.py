import sys

import pandas as pd
from sklearn.linear_model import LinearRegression

group = pd.read_csv(sys.stdin, sep="\t", names=["store", "x", "y"])
slope = LinearRegression().fit(group[["x"]], group.y).coef_[0]
print(group.store[0], round(slope, 6), sep="\t")
