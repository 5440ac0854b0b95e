DATABASE Plant;
CALL SYSUIF.REMOVE_FILE('model', 1);
CALL SYSUIF.INSTALL_FILE('model', 'model.pkl', 'cb!model.pkl');
DROP TABLE scores;
CREATE MULTISET TABLE scores (expected FLOAT) NO PRIMARY INDEX;
INSERT INTO scores SELECT * FROM SCRIPT(
    ON (SELECT "load" FROM readings)
    SCRIPT_COMMAND('python3 -c "
import pickle, sys
slope, intercept = pickle.load(open(''plant/model.pkl'', ''rb''))
for line in sys.stdin: print(slope * int(line) + intercept)"')
    RETURNS('expected FLOAT'));
SELECT COUNT(*) AS n, SUM(expected) AS total FROM scores;
