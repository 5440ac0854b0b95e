import base64
import pickle
import sys

for line in sys.stdin:
    _, taken, load, model = line.rstrip("\n").split("\t")
    if model:
        slope, intercept = pickle.loads(base64.b64decode(model))
    print(taken, "\t", slope * int(load) + intercept)
