import base64
import pickle
import statistics
import sys

rows = [line.rstrip("\n").split("\t") for line in sys.stdin]
loads, temps = ([float(row[column].replace(" ", "")) for row in rows] for column in (1, 2))
model = tuple(statistics.linear_regression(loads, temps))
print(rows[0][0], "\t", base64.b64encode(pickle.dumps(model)).decode())
