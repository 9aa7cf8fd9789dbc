"""The text that gpt.py and distilgpt2.py learn.

Unless you name a file, it is the language reference that comes with Python, by the Python Software
Foundation (PSF licence).
"""

import sys
from pydoc_data.topics import topics

HELD_OUT_EVERY = 20


def read_paragraphs(path):
    """Those for training, and every twentieth for testing. None is in both."""
    try:
        text = "\n\n".join(topics.values()) if path is None else path.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path}: {error}. Give --text a file of UTF-8 text.")
    paragraphs = [*dict.fromkeys(filter(None, map(str.strip, text.split("\n\n"))))]
    if len(paragraphs) < HELD_OUT_EVERY:
        sys.exit(
            f"{path} has {len(paragraphs)} different paragraphs. Give --text a file with at least "
            f"{HELD_OUT_EVERY}, and empty lines between them."
        )
    test = paragraphs[::HELD_OUT_EVERY]
    del paragraphs[::HELD_OUT_EVERY]
    return paragraphs, test
