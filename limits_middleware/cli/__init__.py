"""The ``limits-middleware`` command."""
