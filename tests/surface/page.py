"""docs/api.md."""

from tests.jobs import ROOT
from tests.surface import interfaces, library

PATH = ROOT / "docs/api.md"
OPENING = """\
# API reference

All that is on this page is public, and later releases keep it. So are the formats of
[checkpoints](checkpoints.md) and [tree files](config.md), and the keys in the JSON of
[statistics](statistics.md), [`status`](watching.md#as-json), [logs](logs.md) and
[`doctor`](troubleshooting.md).
Releases may add to any of them.

- The public modules are {modules}.
- Every other module is private, as is every name that is not here, with or without an underscore.
- A class that is shown without parentheses is made for you, and its constructor is private.
- These may change: messages, printed tables, what a built-in codec encodes to, the spans in a
  trace, and what `actorcomm bench` reports.
- Times are in seconds and sizes in bytes. Shares run from 0 to 1.

The package is typed. Annotate a state of mixed values as `dict[str, Any]`, and an operation's
result where you want more than `Any`. `help()` gives each name's whole description.
`python -m tests.surface` writes this page from the source.
"""


def write_page():
    modules = ", ".join(f"`{name}`" for name in ("actorcomm", *library.MODULES))
    parts = [OPENING.format(modules=modules)]
    for title, pages, lines in (*library.sections(), *interfaces.sections()):
        links = ", ".join(f"[{page}]({page}.md)" for page in pages.split())
        parts.append("\n".join([f"## {title}", "", f"See {links}.", "", *lines, ""]))
    return "\n".join(parts)
