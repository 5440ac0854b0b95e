-- The longest run of days on which each store's sales rose, by an awk script that reads the days in order.
\set ON_ERROR_STOP on
BEGIN;
CREATE SCHEMA streaks;
SET LOCAL search_path = streaks;

-- Store n's sales rise for n + 1 days, and then fall back.
CREATE TABLE sales AS
SELECT store, date '2024-01-01' + n AS day, 100 + n % (store + 2) AS amount
FROM generate_series(1, 3) AS store, generate_series(0, 29) AS n;

SELECT sto.install_file('streak', 'streak.awk', $$
BEGIN { FS = OFS = "\t" }
{ days = (NR > 1 && $3 > previous) ? days + 1 : 0; previous = $3 }
NR == 1 || days > longest { store = $1; longest = days; last_day = $2 }
END { print store, longest, last_day }
$$);
SELECT sto.create_operator('longest_streak', 'awk -f streak.awk', returns => 'store int, days int, last_day date',
    partition_by => 'store', order_by => 'day');

SELECT * FROM longest_streak('sales') ORDER BY store;
ROLLBACK;
