"""The Python interface. The command line uses its lower parts too.

Sessions     contexts, context, connecting, plain_sql, statements, alchemy, settings, temporaries
DataFrame    dataframe, relation, column, preview, names, types, declarations
Transfers    loading, storing, upload, reader, reading/, download, binary_copy
Script       script, arguments, execution, progress, deployment, runs, replaying
Functions    function_methods, functions, shipping
Catalog      files, local_files, environments
Testing      trial*, sandbox*
Mistakes     checks, errors
"""
