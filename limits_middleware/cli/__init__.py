"""The ``limits-middleware`` command.

main.py parses the arguments, and imports only the module of the subcommand that was named, so
that a missing extra affects no other. Each module's ``run`` returns the exit code.
"""
