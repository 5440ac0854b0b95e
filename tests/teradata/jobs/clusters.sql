DATABASE Plant;
SET SESSION SEARCHUIFDBPATH = Plant;
CALL SYSUIF.INSTALL_FILE('clusters', 'clusters.R', 'cz!clusters.R');
SELECT centre (FORMAT '--9.99', TITLE 'Centre'), members
FROM SCRIPT(ON (SELECT CHARACTERS(site), "load" FROM readings) PARTITION BY 1
    SCRIPT_COMMAND('Rscript --vanilla ./Plant/clusters.R')
    RETURNS('site INT, centre DECIMAL(4,1), members INT')) AS d
ORDER BY centre
WITH SUM(d.members) (TITLE 'Readings') BY site;
