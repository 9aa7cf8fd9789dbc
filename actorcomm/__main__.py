"""The `actorcomm` command."""

import gc


def main() -> None:
    gc.disable()  # Imports make no garbage, and looking for it would delay every job.
    from actorcomm import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
