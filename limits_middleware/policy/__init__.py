"""Policies and their routes: matching, TOML, derivation, inventory, the in-process check."""
