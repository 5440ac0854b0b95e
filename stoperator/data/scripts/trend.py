#!/usr/bin/env python3
"""Fit a line to one store's sales. Reads store, day and amount; prints the store and its model."""

import sys
from statistics import correlation, linear_regression

rows = [line.rstrip("\n").split("\t") for line in sys.stdin]
days = [float(day) for _, day, _ in rows]
amounts = [float(amount) for _, _, amount in rows]
slope, intercept = linear_regression(days, amounts)
print(rows[0][0], len(rows), intercept, slope, correlation(days, amounts) ** 2, sep="\t")
