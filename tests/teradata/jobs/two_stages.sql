-- Each AMP sums its own rows, and a second script joins their parts.
SELECT * FROM SCRIPT(
    ON (SELECT * FROM SCRIPT(
        ON (SELECT UPPER(site), "load" FROM plant.readings)
        SCRIPT_COMMAND('awk -F, ''{ sum[$1] += $2; n[$1]++ } END { for (k in n) print k "," sum[k] "," n[k] }''')
        DELIMITER(',') RETURNS('site VARCHAR(20), total INT, n INT')))
    HASH BY site LOCAL ORDER BY site
    SCRIPT_COMMAND('awk ''{ sum[$1] += $2; n[$1] += $3 } END { for (k in n) print k "\t" sum[k] / n[k] }''')
    RETURNS('site VARCHAR(20), mean FLOAT'))
ORDER BY site;
