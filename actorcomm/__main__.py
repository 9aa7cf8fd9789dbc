"""The `actorcomm` command."""

import gc
import shlex
import sys
from collections.abc import Callable
from functools import partial

from actorcomm._support import require_support
from actorcomm.errors import ActorcommError, InvalidArgument

_NODE_COMMANDS = ("node", "check", "status", "restart", "drain", "stacks")


def main() -> None:
    gc.disable()  # Imports make no garbage, and looking for it would delay every job.
    try:
        require_support()
        command = _load(sys.argv[1:])
        gc.freeze()
        gc.enable()
        sys.exit(command())
    except ActorcommError as error:
        print(f"actorcomm: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _load(words: list[str]) -> Callable[[], int]:
    """Only what the command needs: loading all of them would triple a node's start."""
    if words[:1] == ["run"]:
        from actorcomm.cli.run import run

        return partial(run, words[1:])
    if words and (words[0].endswith(".py") or words[0] in ("-n", "-m")):
        raise InvalidArgument(f"the command is missing; write `actorcomm run {shlex.join(words)}`")
    if words and words[0] in _NODE_COMMANDS:
        from actorcomm.cli.node_commands import make_app

        return partial(make_app(), prog_name="actorcomm")
    from actorcomm.cli.commands import app

    return partial(app, prog_name="actorcomm")


if __name__ == "__main__":
    main()
