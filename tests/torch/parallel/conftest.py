import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """With tensors this small, more threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
