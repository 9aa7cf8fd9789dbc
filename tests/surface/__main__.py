"""`python -m tests.surface` rewrites docs/api.md."""

from tests.surface.page import PATH, write_page

PATH.write_text(write_page(), "utf-8")
