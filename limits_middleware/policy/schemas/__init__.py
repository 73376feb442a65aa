"""Between policies and schemas.

bounds.py reads what a JSON Schema allows, and derive.py turns that into routes that never
refuse it. annotate.py goes the other way, and writes a policy into an OpenAPI document.
"""
