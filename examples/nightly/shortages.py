import numpy as np
from domomagic import read_dataframe, write_dataframe

products = read_dataframe("demand").merge(read_dataframe("stock"), on="product")
products["to_order"] = np.ceil(products.needed - products.in_stock)
short = products[products.to_order > 0]
print(len(short), "of", len(products), "products are short")
write_dataframe(short[["product", "to_order"]])
