"""Whether time and memory grow in proportion, from a usual size to ten times that.

Each size has a job of its own, of 2 ranks. The time is the best of three, and the memory is how
far the first rank's resident set has risen at its peak, with the inputs. Results are checked.
"""

import argparse
import resource
import time
from functools import partial

import numpy as np

import actorcomm as ac

FACTOR, TRIES = 10, 3


def given(comm, number, length):
    return np.arange(length, dtype=np.float32) % 97 + number % 89 + comm.rank


def check(total, number):
    for place in 0, total.size // 2, total.size - 1:
        if total[place] != 2 * (np.float32(place) % 97 + number % 89) + 1:
            raise ac.ActorcommError(f"sum {number} is wrong at {place}: {total[place]}")


def array_mib(comm, size):
    x = np.resize(given(comm, 0, 97), size << 18)
    yield
    total = comm.all_reduce(x).wait()
    yield
    check(total[-(total.size % 97) - 97 :], 0)


def tensors(comm, size):
    xs = [given(comm, n, 200 + n % 100) for n in range(size)]
    yield
    totals = comm.all_reduce(xs).wait()
    yield
    for number, total in enumerate(totals):
        check(total, number)


def operations_in_flight(comm, size):
    xs = [given(comm, n, 256) for n in range(size)]
    yield
    held = comm.all_reduce(np.zeros(1 << 19, np.float32))  # The rest queue behind it.
    operations = [comm.all_reduce(x) for x in xs]
    totals = [operation.wait() for operation in [held, *operations]][1:]
    yield
    for number, total in enumerate(totals):
        check(total, number)


def messages_in_flight(comm, size):
    xs, peer = [given(comm, n, 256) for n in range(size)], 1 - comm.rank
    yield
    receipts = [comm.recv(peer, tag) for tag in reversed(range(size))]
    for sending in [comm.send(x, peer, tag) for tag, x in enumerate(xs)]:
        sending.wait()
    theirs = [receipt.wait() for receipt in reversed(receipts)]
    yield
    for number, (own, other) in enumerate(zip(xs, theirs, strict=True)):
        check(own + other, number)


def steps(comm, size):
    x = given(comm, 0, 256)
    yield
    for step in range(size):
        comm.sync({"step": step}).wait()
        total = comm.all_reduce(x).wait()
    yield
    check(total, 0)


def trainer_tensors(comm, size, count=5):
    params = {f"p{n}": np.zeros(256, np.float32) for n in range(size)}
    gradients = dict.fromkeys(params, given(comm, 0, 256))
    trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=1.0), global_batch=2)
    yield
    for step in trainer.steps(2, max_steps=count):
        for _ in step:
            step.add(gradients, 0.0)
    yield
    check(params[f"p{size - 1}"] * -2 / count, 0)


def trainer_steps(comm, size):
    return trainer_tensors(comm, 10, size)


USUAL = {
    array_mib: 25,
    tensors: 1000,
    operations_in_flight: 1000,
    messages_in_flight: 1000,
    steps: 5000,
    trainer_tensors: 300,
    trainer_steps: 300,
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(comm, case, size):
    """A case yields before and after the part that is timed."""
    for _ in case(comm, 2):
        pass
    before, times = peak_mib(), []
    for _ in range(TRIES):
        next(stages := case(comm, size))
        comm.barrier().wait()
        began = time.perf_counter()
        next(stages)
        times.append(time.perf_counter() - began)
        next(stages, None)
    return min(times), peak_mib() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--cases", default=",".join(case.__name__ for case in USUAL))
    options = parser.parse_args()
    print(f"{'':22}{'usual':>7}{'ms':>18}{'growth':>8}{'MiB':>16}")
    for case, size in USUAL.items():
        if case.__name__ in options.cases.split(","):
            (short_s, little), (long_s, much) = (
                ac.spawn(partial(measure, case=case, size=each), 2, transport=options.transport)[0]
                for each in (size, FACTOR * size)
            )
            times, memory = (
                f"{short_s * 1e3:.1f} to {long_s * 1e3:.1f}",
                f"{little:.0f} to {much:.0f}",
            )
            print(f"{case.__name__:22}{size:7}{times:>18}{long_s / short_s:8.1f}{memory:>16}")


if __name__ == "__main__":
    main()
