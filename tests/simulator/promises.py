"""The promises that the simulator checks, and how a broken one is reported."""

ALL_OR_NOTHING = "all or nothing"
NO_SPECIAL_RANK = "no special rank or host"
ONE_JOB = "one job"
BUSY_IS_NOT_DEAD = "busy is not dead"
NO_SILENT_HANG = "no silent hang"
TRAINING = "failures do not change training"


class Broken(AssertionError):
    def __init__(self, promise, how):
        super().__init__(promise, how)
        self.promise, self.how = promise, how

    def __str__(self):
        return f'"{self.promise}" is broken: {self.how}'


def require(condition, promise, how, *details):
    if not condition:
        raise Broken(promise, how.format(*details))
