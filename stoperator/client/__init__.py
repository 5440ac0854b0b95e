"""The Python interface. The command line uses its lower parts too."""
