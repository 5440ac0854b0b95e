import csv
import sys

rows = list(csv.reader(sys.stdin, delimiter="\t"))
if not rows:
    sys.exit()

import numpy as np  # noqa: E402
import statsmodels.api as sm  # noqa: E402

x, y = np.array([row[1:] for row in rows], dtype=float).T
result = sm.OLS(y, sm.add_constant(x)).fit(cov_type="HC3")
for term, estimate, error in zip(("intercept", "slope"), result.params, result.bse, strict=True):
    print(rows[0][0], term, round(estimate, 6), round(error, 6), sep="\t")
