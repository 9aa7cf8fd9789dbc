import threading

from cupy import _blocks, _machine, _queues


class _Entered(threading.local):
    def __init__(self):
        self.before = []


_entered = _Entered()


def get_device_id():
    return _machine.current_device()


class Device:
    def __init__(self, device=None):
        self.id = get_device_id() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        before = get_device_id()
        self.use()
        _entered.before.append(before)
        return self

    def __exit__(self, *exception):
        _machine.set_device(_entered.before.pop())

    def use(self):
        _machine.set_device(self.id)
        return self

    def synchronize(self):
        for work in [queue.last() for queue in _queues.of_device(_machine.checked(self.id))]:
            work.wait()

    @property
    def compute_capability(self):
        _machine.checked(self.id)
        return "90"

    @property
    def pci_bus_id(self):
        return _machine.bus_id(self.id)

    @property
    def mem_info(self):
        used = sum(block.size for block in _blocks.of_device(_machine.checked(self.id)))
        return _machine.MEMORY_BYTES - used, _machine.MEMORY_BYTES
