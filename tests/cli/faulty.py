"""A check that ends badly."""

import time

from actorcomm.cli.doctor.findings import Finding
from tests.jobs import die


def check(ending):
    yield Finding("ok", "first", "so far, so good")
    print("last words", flush=True)
    {"crash": die, "hang": lambda: time.sleep(60), "error": lambda: 1 / 0}[ending]()
