"""Reads one store's rows, and prints its trend."""

import sys
from statistics import linear_regression

stores, days, amounts = zip(*(line.rstrip("\n").split("\t") for line in sys.stdin), strict=True)
slope, intercept = linear_regression(list(map(float, days)), list(map(float, amounts)))
print(stores[0], slope, intercept, sep="\t")
