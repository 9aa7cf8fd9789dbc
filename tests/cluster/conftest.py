import asyncio

import pytest

from actorcomm.cluster import mesh
from tests.cluster.nodes import Site


@pytest.fixture
async def site(monkeypatch):
    """It fails the test if a callback of the loop has raised."""
    monkeypatch.setattr(mesh, "STARTUP_S", 0)
    raised = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context))
    async with Site() as site:
        yield site
    assert not raised
