"""The numbered promises of OTP's that the tests hold us to. Those from 61 on are about nodes."""

import re

from tests.jobs import ROOT


def test_every_promise_has_a_test():
    text = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    numbers = {int(number) for number in re.findall(r"def test_otp_(\d\d)_", text)}
    assert numbers == set(range(1, 67))
