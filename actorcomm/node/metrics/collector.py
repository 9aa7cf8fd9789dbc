"""Turns what a node knows of its ranks into Prometheus' metrics. It asks no rank."""

import math
import threading
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from prometheus_client import Metric
from prometheus_client.registry import Collector

from actorcomm.node.job import JobRunner
from actorcomm.node.roster import Entry, State
from actorcomm.telemetry.counts import Traffic
from actorcomm.telemetry.figures import RankStats

PREFIX = "actorcomm_"

# A name that ends in _total is a counter's, and any other a gauge's. Names are kept for good.
HELP = {
    "node_info": "The node's name.",
    "rank_failures_total": "Processes of this rank that failed on this node.",
    "rank_restarts_total": "Times that this node started the rank again.",
    "rank_incarnation": "0 in a rank's first process, and higher in each later one.",
    "rank_state": "1 for the state that the rank is in, and 0 for the others.",
    "heartbeat_age_seconds": "Since the node last heard from the rank.",
    "step": "The step that the rank is at.",
    "checkpoint_step": "The step of the last whole checkpoint.",
    "checkpoint_timestamp_seconds": "When the rank learnt that it is whole.",
    "wait_seconds": "How long an operation that does not get on has waited.",
    "waiting_for": "1 for each peer that such an operation has not heard from.",
    "measured_seconds_total": "The time that the rank's counters cover.",
    "communication_seconds_total": "Time in which the program was blocked in operations.",
    "lost_seconds_total": "Time that failures cost.",
    "peer_failures_total": "Failures of other ranks that this one has seen.",
    "peer_replacements_total": "Replacements that this rank has seen.",
    "actor_restarts_total": "Restarts in the rank's own tree.",
    "operation_calls_total": "Operations that committed.",
    "operation_bytes_total": "Their payload.",
    "operation_seconds_total": "Their time, with the wait for peers.",
    "algorithm_calls_total": "Operations that committed, by algorithm.",
    "algorithm_bytes_total": "Their payload, by algorithm.",
    "algorithm_seconds_total": "Their time, by algorithm.",
    "link_sent_bytes_total": "Sent to a peer, with headers.",
    "link_received_bytes_total": "Received from a peer, with headers.",
    "link_pieces_total": "Pieces that have arrived from a peer.",
    "link_receive_seconds_total": "From the first byte of each piece to its last.",
    "codec_calls_total": "Compressed operations that committed.",
    "codec_input_bytes_total": "Their tensors' size.",
    "codec_output_bytes_total": "Their encodings' size.",
    "codec_encode_seconds_total": "Time in encoding.",
    "codec_decode_seconds_total": "Time in decoding.",
    "steps_total": "A trainer's steps that committed.",
    "step_part_seconds_total": "Their time, by part.",
    "samples_total": "This rank's own samples in them.",
    "job_samples_total": "The whole job's samples in them.",
    "job_tokens_total": "The whole job's tokens in them.",
    "batch_share_samples": "This rank's samples in the last step.",
    "transfer_copies_total": "Copies across the GPU's bus.",
    "transfer_bytes_total": "Their size.",
    "transfer_seconds_total": "Their time.",
    "paged_bytes_total": "Offloaded state that was paged in or out.",
    "memory_bytes": "The rank's memory, by kind.",
    "memory_pressure_ratio": "How full the tightest limit is.",
    "gpu_utilisation_ratio": "How busy the rank's GPU is.",
    "gpu_memory_used_bytes": "In use on that GPU, by any process.",
    "gpu_memory_capacity_bytes": "That GPU's memory.",
    "gpu_temperature_celsius": "That GPU's temperature.",
}

Figure = tuple[str, float | None, Mapping[str, object]]  # a name, a value if known, and labels


class NodeCollector(Collector):
    """It runs on a scraper's thread, and only reads what the node's loop replaces whole."""

    def __init__(self, node: str, job: JobRunner) -> None:
        self._node, self._job = node, job
        self._turn = threading.Lock()  # Many threads at once would crowd the loop out of the GIL.

    def collect(self) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        with self._turn:
            for name, value, labels in self._figures():
                if value is not None and math.isfinite(value):
                    if name not in metrics:
                        metrics[name] = _declare(name)
                    texts = {key: str(each) for key, each in labels.items()}
                    metrics[name].add_sample(PREFIX + name, texts, value)
        return list(metrics.values())

    def _figures(self) -> Iterator[Figure]:
        yield "node_info", 1, {"node": self._node}
        tally, roster = self._job.tally, self._job.roster
        for rank, count in tally.failures.copy().items():
            yield "rank_failures_total", count, {"rank": rank}
        for rank, count in tally.restarts.copy().items():
            yield "rank_restarts_total", count, {"rank": rank}
        for rank, entry in roster.entries.copy().items() if roster else ():
            for name, value, labels in _of_process(entry):
                yield name, value, {"rank": rank, **labels}


def _declare(name: str) -> Metric:
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    return Metric(PREFIX + name.removesuffix("_total"), HELP[name], kind)


def _of_process(entry: Entry) -> Iterator[Figure]:
    state = entry.state
    yield "rank_incarnation", entry.member.incarnation, {}
    for each in get_args(State):
        yield "rank_state", int(each == state), {"state": each}
    yield "heartbeat_age_seconds", entry.heard_s, {}
    if entry.is_connected and (stats := entry.readings.total(entry.pid)) is not None:
        for part in _of_progress, _of_traffic, _of_training, _of_hardware:
            yield from part(stats)


def _of_progress(stats: RankStats) -> Iterator[Figure]:
    yield "step", stats.step, {}
    if (saved := stats.checkpoint) is not None:
        yield "checkpoint_step", saved.step, {}
        yield "checkpoint_timestamp_seconds", saved.time, {}
    if (wait := stats.wait) is not None:
        yield "wait_seconds", wait.seconds, {"operation": wait.operation}
        for peer in wait.ranks:
            yield "waiting_for", 1, {"peer": peer}
    yield "measured_seconds_total", stats.seconds, {}
    yield "communication_seconds_total", stats.communication_seconds, {}
    yield "lost_seconds_total", stats.lost_seconds, {}
    yield "peer_failures_total", stats.failures, {}
    yield "peer_replacements_total", stats.replacements, {}
    yield "actor_restarts_total", stats.actor_restarts, {}


def _of_traffic(stats: RankStats) -> Iterator[Figure]:
    yield from _of_calls("operation", stats.operations)
    yield from _of_calls("algorithm", stats.algorithms)
    for peer, link in stats.links.items():
        labels: Mapping[str, object] = {"peer": peer, "medium": link.medium}
        yield "link_sent_bytes_total", link.bytes_sent, labels
        yield "link_received_bytes_total", link.bytes_received, labels
        yield "link_pieces_total", link.count, labels
        yield "link_receive_seconds_total", link.seconds, labels
    for name, codec in stats.codecs.items():
        labels = {"codec": name}
        yield "codec_calls_total", codec.calls, labels
        yield "codec_input_bytes_total", codec.bytes_before, labels
        yield "codec_output_bytes_total", codec.bytes_after, labels
        yield "codec_encode_seconds_total", codec.encode_seconds, labels
        yield "codec_decode_seconds_total", codec.decode_seconds, labels


def _of_calls(kind: str, table: Mapping[str, Traffic]) -> Iterator[Figure]:
    for name, traffic in table.items():
        yield f"{kind}_calls_total", traffic.count, {kind: name}
        yield f"{kind}_bytes_total", traffic.bytes, {kind: name}
        yield f"{kind}_seconds_total", traffic.seconds, {kind: name}


def _of_training(stats: RankStats) -> Iterator[Figure]:
    if (training := stats.training) is not None:
        yield "steps_total", training.steps, {}
        for part, seconds in training.parts.items():
            yield "step_part_seconds_total", seconds, {"part": part}
        yield "samples_total", training.own_samples, {}
        yield "job_samples_total", training.samples, {}
        yield "job_tokens_total", training.tokens, {}
        yield "batch_share_samples", training.last_share, {}


def _of_hardware(stats: RankStats) -> Iterator[Figure]:
    for direction, transfers in {"to_host": stats.to_host, "to_device": stats.to_device}.items():
        yield "transfer_copies_total", transfers.copies, {"direction": direction}
        yield "transfer_bytes_total", transfers.bytes, {"direction": direction}
        yield "transfer_seconds_total", transfers.seconds, {"direction": direction}
    yield "paged_bytes_total", stats.bytes_paged_in, {"direction": "in"}
    yield "paged_bytes_total", stats.bytes_paged_out, {"direction": "out"}
    for kind, size in stats.memory.items():
        yield "memory_bytes", size, {"kind": kind}
    yield "memory_pressure_ratio", stats.memory_pressure, {}
    if (gpu := stats.gpu) is not None:
        labels = {"gpu": gpu.bus_id}
        yield "gpu_utilisation_ratio", gpu.utilisation, labels
        yield "gpu_memory_used_bytes", gpu.memory_used, labels
        yield "gpu_memory_capacity_bytes", gpu.memory_total, labels
        yield "gpu_temperature_celsius", gpu.temperature, labels
