import pytest

import actorcomm as ac


@pytest.fixture
def comm():
    with ac.connect() as comm:
        yield comm
