"""Generated services and traffic, run bare and guarded in virtual time.

    loop.py       the event loop whose clock jumps
    world.py      one run: a service, its clients, and what became of each request
    backends.py   what handlers wait for: pools, a server with no queue, threads, memory
    scene.py      what the next two are made of
    overload.py   families of overloaded services
    healthy.py    families that only look overloaded
    memory.py     families for memory control

``python -m benchmarks.simulator`` runs them, and ``--help`` says how to replay one.
"""
