"""Quotas: what each client may use over a period, counted in this process or in a store."""
