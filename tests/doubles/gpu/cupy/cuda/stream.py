import itertools
import threading
import weakref

from cupy import _machine, _queues

_ANY_DEVICE = -1
_event_handles = itertools.count(0x6000_0000, 16)
_events = weakref.WeakValueDictionary()


class _Current(threading.local):
    def __init__(self):
        self.by_device, self.entered = {}, []


_current = _Current()


def get_current_stream(device_id=-1):
    device = _machine.current_device() if device_id == _ANY_DEVICE else device_id
    return _current.by_device.get(device, Stream.null)


def _current_queue():
    return _queues.find(get_current_stream().ptr)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device, self._work = _machine.current_device(), _queues.NOTHING
        self.ptr = next(_event_handles)
        _events[self.ptr] = self

    @property
    def done(self):
        return self._work.poll()

    def record(self, stream=None):
        queue = _queues.find((stream or get_current_stream()).ptr)
        if queue.device != self._device:
            text = f"an event of device {self._device} was recorded on device {queue.device}"
            raise _machine.misuse(text, _machine.INVALID_HANDLE)
        self._work = queue.mark()

    def synchronize(self):
        self._work.wait()


class Stream:
    _owned = None

    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        if ptds:
            raise NotImplementedError("the double has no per-thread default stream")
        self.ptr, self.device_id = 0, _ANY_DEVICE
        if not null:
            self._owned = _queues.create(_machine.current_device(), blocking=not non_blocking)
            self.ptr, self.device_id = self._owned.handle, self._owned.device

    @classmethod
    def from_external(cls, obj):
        if not hasattr(obj, "__cuda_stream__"):
            raise TypeError(f"{type(obj).__name__} does not implement __cuda_stream__")
        stream = cls(null=True)
        (_, stream.ptr), stream._foreign = obj.__cuda_stream__(), obj
        return stream

    def __del__(self):
        if self._owned is not None:
            self._owned.destroyed = True

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        self.use()
        _current.entered.append((_machine.current_device(), self))
        return self

    def __exit__(self, *exception):
        """As in CuPy, it goes back to the last `with`, and not to the last `use`."""
        device, _ = _current.entered.pop()
        outer = [stream for its, stream in _current.entered if its == device]
        _current.by_device[device] = outer[-1] if outer else Stream.null

    def use(self):
        device = _machine.current_device()
        if self.device_id not in (_ANY_DEVICE, device):
            raise RuntimeError(
                f"This stream is of device {self.device_id}, and {device} is current"
            )
        _current.by_device[device] = self
        return self

    @property
    def done(self):
        return _queues.find(self.ptr).mark().poll()

    @property
    def is_non_blocking(self):
        return not _queues.find(self.ptr).blocking

    def synchronize(self):
        _queues.find(self.ptr).mark().wait()

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        _queues.find(self.ptr).follow(event._work)


Stream.null = Stream(null=True)
