"""The process in which one check runs. It reports each finding at once, as a line of JSON."""

import importlib
import json
import sys

import msgspec

from actorcomm.cli.doctor.findings import Finding
from actorcomm.errors import ActorcommError, describe_reason


def main(path: str, module: str, name: str, arguments: list[object]) -> None:
    with open(path, "ab", buffering=0) as report:

        def write(record: Finding | str) -> None:
            line = json.dumps(msgspec.to_builtins(record), ensure_ascii=False) + "\n"
            report.write(line.encode(errors="replace"))

        try:
            for finding in getattr(importlib.import_module(module), name)(*arguments):
                write(finding)
        except Exception as error:
            write(str(error) if isinstance(error, ActorcommError) else describe_reason(error))
            raise


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
