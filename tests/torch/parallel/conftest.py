import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """With tensors this small, more threads only spin."""
    import torch  # Here, since a folder whose conftest.py fails cannot be skipped.

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
