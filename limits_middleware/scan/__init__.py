"""Measuring bodies. No I/O and no async: everything here is ``feed(bytes)``, ``finish()``."""
