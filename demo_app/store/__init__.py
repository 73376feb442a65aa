"""SQLite. All of the SQL is in this package."""
