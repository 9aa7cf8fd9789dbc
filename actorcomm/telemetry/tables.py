"""`Stats` as text."""

from collections.abc import Iterator, Mapping, Sequence

from actorcomm.errors import name_ranks, printable
from actorcomm.telemetry.counts import Traffic
from actorcomm.telemetry.figures import Rate, Timing, TrainingStats
from actorcomm.telemetry.stats import Stats
from actorcomm.telemetry.wording import ABSENT, duration, number, share, size, speed, table

MAX_ROWS = 32  # of each table

Rows = Iterator[Sequence[str]]


def describe_stats(stats: Stats) -> str:
    seconds = max((each.seconds for each in stats.ranks.values()), default=0)
    tables = [
        _traffic("OPERATION", stats.operations),
        _traffic("ALGORITHM", stats.algorithms),
        *(make(stats) for make in (_links, _codecs, _transfers, _memory, _gpus)),
    ]
    head = [f"{name_ranks(stats.ranks) if stats.ranks else 'no rank'}, over {duration(seconds)}"]
    if (training := stats.training) is not None:
        head.append(describe_speed(training))
        tables += [_parts(training), _layers(training)]
    head.append(describe_failures(stats))
    parts = [head, *(table(_cut(rows)) for each in tables if len(rows := [*each]) > 1)]
    return "\n\n".join([*map("\n".join, parts), str(stats.diagnose())])


def describe_speed(training: TrainingStats) -> str:
    def describe(rate: Rate, unit: str) -> str:
        more = f"average {number(rate.average)}, peak {number(rate.peak)}"
        return f"{number(rate.current)} {unit}/s ({more})"

    rates = (training.samples_per_second, "samples"), (training.tokens_per_second, "tokens")
    each_step = f"{duration(training.seconds / training.steps)} a step"
    return ", ".join([each_step, *(describe(rate, unit) for rate, unit in rates if rate)])


def describe_failures(stats: Stats) -> str:
    counts = f"failures {stats.failures}, replacements {stats.replacements}"
    if stats.goodput is not None:
        counts += f", goodput {stats.goodput:.1%}"
    if last := next((each for each in reversed(stats.recoveries) if each.lost), None):
        rank, cause = next(iter(last.lost.items()))
        counts += f"; last, rank {rank} {cause}, which cost {duration(last.seconds)}"
    return printable(counts)


def _cut(rows: list[Sequence[str]]) -> list[Sequence[str]]:
    more = len(rows) - 1 - MAX_ROWS
    return rows if more <= 0 else [*rows[: 1 + MAX_ROWS], (f"... and {more:,} more",)]


def _traffic(heading: str, by_name: Mapping[str, Traffic]) -> Rows:
    yield heading, "COUNT", "BYTES", "TIME", "BANDWIDTH"
    for name, each in sorted(by_name.items(), key=lambda item: -item[1].seconds):
        yield (
            name,
            f"{each.count:,}",
            size(each.bytes),
            duration(each.seconds),
            speed(each.bandwidth),
        )


def _links(stats: Stats) -> Rows:
    yield "RANK", "PEER", "LINK", "SENT", "RECEIVED", "RECEIVING", "BANDWIDTH"
    for (rank, peer), link in sorted(stats.links.items(), key=lambda item: -item[1].seconds):
        moved = size(link.bytes_sent), size(link.bytes_received)
        yield (
            str(rank),
            str(peer),
            link.medium,
            *moved,
            duration(link.seconds),
            speed(link.bandwidth),
        )


def _codecs(stats: Stats) -> Rows:
    yield "CODEC", "CALLS", "RATIO", "ERROR", "ENCODING", "DECODING"
    for name, each in stats.codecs.items():
        times = duration(each.encode_seconds), duration(each.decode_seconds)
        yield name, f"{each.calls:,}", number(each.ratio), number(each.relative_error), *times


def _transfers(stats: Stats) -> Rows:
    yield "COPIES", "COUNT", "BYTES", "TIME"
    for way, each in (("to the host", stats.to_host), ("to the GPU", stats.to_device)):
        if each.copies:
            yield way, f"{each.copies:,}", size(each.bytes), duration(each.seconds)


def _memory(stats: Stats) -> Rows:
    kinds = dict.fromkeys(kind for each in stats.ranks.values() for kind in each.memory)
    yield "RANK", *map(str.upper, kinds), "PRESSURE"
    for rank, each in stats.ranks.items():
        yield str(rank), *(size(each.memory.get(k)) for k in kinds), share(each.memory_pressure)


def _gpus(stats: Stats) -> Rows:
    yield "RANK", "GPU", "UTILISATION", "USED", "TOTAL", "°C"
    for rank, each in stats.ranks.items():
        if (gpu := each.gpu) is not None:
            memory = size(gpu.memory_used), size(gpu.memory_total)
            yield str(rank), gpu.bus_id, share(gpu.utilisation), *memory, number(gpu.temperature)


def _parts(training: TrainingStats) -> Rows:
    yield "PART", "TIME", "EACH STEP"
    for part, seconds in sorted(training.parts.items(), key=lambda item: -item[1]):
        yield part, duration(seconds), duration(seconds / training.steps)


def _layers(training: TrainingStats) -> Rows:
    def spread(timing: Timing | None) -> list[str]:
        return [*map(duration, (timing.min, timing.mean, timing.max))] if timing else [ABSENT] * 3

    def cost(name: str) -> float:
        times = training.layers[name]
        return sum(each.seconds for each in (times.forward, times.backward) if each)

    yield "LAYER", "FORWARD MIN", "MEAN", "MAX", "BACKWARD MIN", "MEAN", "MAX"
    for name in sorted(training.layers, key=cost, reverse=True):
        yield name, *spread(training.layers[name].forward), *spread(training.layers[name].backward)
