"""Judges a finished job by its history alone. It imports nothing of actorcomm's."""

from collections import defaultdict
from itertools import pairwise

ORDERLY = ("done", "Drained")
CUT_OFF = ("NoQuorum", "Evicted", "refused")


def complaints(records, stall_limit_s):
    by_event = defaultdict(list)
    for record in records:
        by_event[record["event"]].append(record)
    steps = by_event["step"]
    ends = {record["who"]: record["how"] for record in by_event["end"]}
    found = [f"on {record['who']}, {record['what']}" for record in by_event["wrong"]]
    found += [f"{who} ended in {how}" for who, how in ends.items() if how not in ORDERLY + CUT_OFF]
    if "done" not in ends.values():
        found.append("no rank finished")
    found += _breaks_in_lineage(steps)
    found += _disagreements(steps, ends)
    found += _unprovoked_losses(records, ends)
    found += [
        f"no step committed for {seconds:.1f} s after {kind}"
        for kind, seconds in stalls(records)
        if seconds > stall_limit_s
    ]
    return found


def has_committed(step):
    return step["outcomes"]["job"][5:] not in ([], [None])


def stalls(records):
    """Each gap between two committed steps, with the fault that opened the last episode."""
    kind, is_calm, newest, since = "the start", True, -1, None
    for record in records:
        if record["event"] == "calm":
            is_calm = True
        elif record["event"] == "fault" and is_calm:
            kind, is_calm = record["kind"], False
        elif record["event"] == "step" and record["step"] > newest and has_committed(record):
            if since is not None:
                yield kind, record["at"] - since
            newest, since = record["step"], record["at"]


def _grouped(records, field):
    groups = defaultdict(list)
    for record in records:
        groups[record[field]].append(record)
    return groups


def _breaks_in_lineage(steps):
    """Nobody gets into a step before all have come, so even the doomed began it as the others."""
    for number, records in _grouped(steps, "step").items():
        if len({record["state"] for record in records}) > 1:
            states = {record["who"]: record["state"] for record in records}
            yield f"step {number} began from different states: {states}"
    for who, records in _grouped(steps, "who").items():
        for before, after in pairwise(records):
            if after["step"] != before["step"] + 1:
                yield f"{who} went from step {before['step']} to {after['step']}"
            elif (after["state"] != before["state"]) != has_committed(before):
                yield f"the state of {who} does not follow from step {before['step']}"


def _disagreements(steps, ends):
    last_steps = {record["who"]: record["step"] for record in steps}
    for number, records in _grouped(steps, "step").items():
        survivors, leavers = [], []
        for record in records:
            goes_on = last_steps[record["who"]] > number or ends.get(record["who"]) in ORDERLY
            (survivors if goes_on else leavers).append(record)
        if not survivors:
            yield f"nobody went on from step {number}"
        if len({tuple(record["members"]) for record in survivors}) > 1:
            yield f"the survivors of step {number} differ about its members"
        kept = {}
        for record in survivors:
            for scope, outcomes in record["outcomes"].items():
                if kept.setdefault(scope, outcomes) != outcomes:
                    yield f"in step {number}, {record['who']} has {outcomes}, not {kept[scope]}"
        for record in leavers:
            for scope in record["outcomes"].keys() & kept:
                pairs = zip(record["outcomes"][scope], kept[scope], strict=False)
                results = [(own, theirs) for own, theirs in pairs if own is not None]
                if any(own != theirs for own, theirs in results[:-1]):
                    yield f"in step {number}, {record['who']} went on past a discarded result"


def _unprovoked_losses(records, ends):
    present = _grouped((record for record in records if record["event"] == "step"), "step")
    hosts, ranks_hit, hosts_hit, kinds = {}, set(), set(), []
    for record in records:
        if record["event"] == "start":
            hosts[record["who"]] = record["host"]
        elif record["event"] == "fault":
            ranks_hit.update(record["ranks"])
            hosts_hit.update(record["hosts"])
            kinds.append(record["kind"])
        elif record["event"] == "calm":
            for who in hosts.keys() - {step["who"] for step in present[record["step"]]}:
                if hosts.pop(who) not in hosts_hit and who not in ranks_hit:
                    yield f"{who} was lost by step {record['step']}, though {kinds} spared it"
            ranks_hit, hosts_hit, kinds = set(), set(), []
    yield from (f"{who} did not finish" for who in hosts if ends.get(who) != "done")
