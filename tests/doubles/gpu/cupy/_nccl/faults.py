import threading


class Faults:
    """Switches that a rank sets in its own process. Each acts once, and then turns itself off."""

    __slots__ = ("_released", "abort_hangs", "async_error", "constructor_hangs", "group_blocks")

    def __init__(self):
        self.constructor_hangs = False  # before it has joined
        self.abort_hangs = False
        self.group_blocks = False  # The thread that launches the next sends or receives blocks.
        self.async_error = 0  # A status, for the next communicator that is checked or has work.
        self._released = threading.Event()

    def release(self):
        """Let the calls that hang now go on."""
        released, self._released = self._released, threading.Event()
        released.set()

    def _take(self, name):
        if value := getattr(self, name):
            setattr(self, name, False)
        return value

    def _hang_if(self, name):
        released = self._released
        if self._take(name):
            released.wait()


faults = Faults()
