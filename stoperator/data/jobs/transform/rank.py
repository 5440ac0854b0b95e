from domomagic import read_dataframe, write_dataframe

totals = read_dataframe()
totals["rank"] = totals["total"].rank(ascending=False, method="min").astype(int)
write_dataframe(totals)
