"""One of our ranks. A replacement gets the weights from a peer."""

import actorcomm as ac
from actorcomm.cli.bench.recovery.work import Brief, Work


def main(brief: Brief) -> None:
    with ac.connect(transport=brief.transport, failure_timeout=brief.timeout) as comm:
        work, step = Work(brief, comm.rank), 0
        while brief.is_wanted:
            step, work.weights = comm.sync((step, work.weights)).wait()
            try:
                comm.all_reduce(work.fill(step), out=work.x).wait()
            except ac.MembershipChanged:
                continue
            work.commit(step)
            step += 1


if __name__ == "__main__":
    main(Brief.given())
