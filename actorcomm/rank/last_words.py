"""What a rank tells its node of the error with which it leaves."""

import os
import traceback

from actorcomm.errors import describe_reason

MAX_CAUSE_CHARACTERS = 500
MAX_TRACEBACK_CHARACTERS = 4000


def trace(error: BaseException | None) -> str:
    text = "" if error is None else "".join(traceback.format_exception(error))
    return text[-MAX_TRACEBACK_CHARACTERS:].encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    """The error's first line, and where the user's code met it."""
    text = describe_reason(error).splitlines()[0][:MAX_CAUSE_CHARACTERS]
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    walk = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in walk]
    outside = [place for place in places if not place[0].startswith(package)]
    if not outside:
        return text
    file, line = ([place for place in outside if not _is_library(place[0])] or outside)[-1]
    return f"{text} ({os.path.basename(file)}:{line})"


def _is_library(file: str) -> bool:
    standard = os.path.dirname(traceback.__file__) + os.sep
    return file.startswith((standard, "<frozen ")) or f"-packages{os.sep}" in file
