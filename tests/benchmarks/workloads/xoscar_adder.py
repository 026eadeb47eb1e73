"""xoscar's actor, in a module of its own so that the pool's other process can import it."""

import xoscar


class Adder(xoscar.Actor):
    async def increment(self, value):
        return value + 1
