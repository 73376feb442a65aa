"""Between policies and schemas.

operations.py lists what an OpenAPI document serves. bounds.py reads what a schema allows,
declared.py the rules written in it, and inputs.py both, for one operation. stating.py turns those
into rules, and derive.py into routes. annotate.py goes the other way, from a policy into a
document, and audit.py compares the two.
"""
