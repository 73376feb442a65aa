"""Rules, paths and settings, compiled into the table that the scanners walk."""
