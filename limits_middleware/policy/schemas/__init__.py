"""Between policies and schemas.

Every schema is read once, into Shapes (shapes.py): a JSON Schema by json_schema.py, and pydantic's
own by the FastAPI layer. places.py unfolds those into what may be at each path of a request, and
stating.py turns that into rules. Nothing else looks inside a schema.

operations.py lists what an OpenAPI document serves, inputs.py has the places of one operation, and
derive.py makes routes of them. annotate.py goes the other way, from a policy into a document, and
audit.py compares the two.
"""
