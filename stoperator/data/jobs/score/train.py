from domomagic import read_dataframe, write_dataframe

model = read_dataframe().groupby("store")["amount"].agg(["mean", "std"])
# ./project is shared by the job's tasks, and kept between its runs.
model.to_pickle("project/model.pickle")
write_dataframe(model.reset_index())
