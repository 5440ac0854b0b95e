import sys

with open("model.bin", "rb") as model:
    for line in sys.stdin:
        model.seek(int(line) * 100_000)
        print(line.strip(), model.read(1)[0], sep="\t")
