"""What the service does. Nothing here knows of a transport, or of SQL."""
