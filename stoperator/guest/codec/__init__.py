"""Values between PostgreSQL and Python. Functions, script tasks and the client all use this one codec.

In between, a column is *stored*: an Arrow array of its values as binary COPY has them. A column that only
PostgreSQL can parse is stored as text instead, and `buffers.is_text` tells the two apart.

    types        the table of types. numbers, times, strings and arrays have its entries
    rows         stored columns to and from COPY's formats
    storing      Arrow or Python values as a stored column, or an error if one would change
    inference    the types of values for which no column is declared
    dataframes   pandas and polars
"""
