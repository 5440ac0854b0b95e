"""The parts of the fork server. They import little, since the script will find it all loaded."""
