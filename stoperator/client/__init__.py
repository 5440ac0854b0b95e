"""The Python interface: contexts, DataFrame, Script, files and types."""
