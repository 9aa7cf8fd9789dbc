"""The command line of a node or a rank."""

import sys


def command_for(module: str) -> list[str]:
    """Calls the `main` of one of this package's modules with the words that are appended."""
    # Collecting garbage would take a quarter of the time of the imports, and they leave none.
    code = (
        f"import gc, sys; gc.disable(); from actorcomm.spawning.{module} import main; "
        "gc.freeze(); gc.enable(); sys.exit(main(*sys.argv[1:]))"
    )
    return [sys.executable, "-P", "-c", code]
