#!/usr/bin/env python3
"""The map step of a word count: for each word of the input, print the word, a tab and 1."""

import sys

for row in sys.stdin:
    for word in row.split():
        print(word, 1, sep="\t")
