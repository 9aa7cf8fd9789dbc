"""A node's notices as log records, for the handlers that its actors add."""

import contextlib
import logging
import queue
import threading

NOTICES = "actorcomm.node"
MAX_UNHANDLED = 10_000  # Past this they are dropped.

_MARK = "is_notice"


class Notices:
    """Handlers run in order on a thread of their own, so one that blocks holds up only others."""

    def __init__(self) -> None:
        self._log = logging.getLogger(NOTICES)
        self._records: queue.Queue[logging.LogRecord] = queue.Queue(MAX_UNHANDLED)
        threading.Thread(target=self._hand_over, daemon=True).start()

    @staticmethod
    def has_published(record: logging.LogRecord) -> bool:
        return hasattr(record, _MARK)

    def publish(self, text: str, level: int) -> None:
        if self._log.isEnabledFor(level) and self._log.hasHandlers():
            record = self._log.makeRecord(
                NOTICES, level, "", 0, text, (), None, extra={_MARK: True}
            )
            with contextlib.suppress(queue.Full):
                self._records.put_nowait(record)

    def drain(self, timeout: float) -> None:
        with (done := self._records.all_tasks_done):
            done.wait_for(lambda: not self._records.unfinished_tasks, timeout)

    def _hand_over(self) -> None:
        while True:
            record = self._records.get()
            try:
                self._log.handle(record)
            except Exception:
                logging.getLogger("actorcomm").exception("a handler of the node's notices failed")
            self._records.task_done()
