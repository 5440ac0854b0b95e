"""Launchers start a command in its folder and measure it. They hold no rule about rows or failure."""
