"""Reads one customer's clicks in time order. Half an hour without a click starts a new visit."""

import sys
from datetime import datetime, timedelta
from itertools import pairwise

clicks = [line.rstrip("\n").split("\t") for line in sys.stdin]
if clicks:
    times = [datetime.fromisoformat(clicked_at) for _, clicked_at in clicks]
    pauses = sum(later - earlier > timedelta(minutes=30) for earlier, later in pairwise(times))
    print(clicks[0][0], pauses + 1, sep="\t")
