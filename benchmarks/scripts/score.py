import sys

for line in sys.stdin:
    id, store, day, score, price, label = line.rstrip("\n").split("\t")
    print(id, store, day, float(score) * 2 + 1, price, label.upper(), sep="\t")
