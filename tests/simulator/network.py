"""What lies between the nodes. It delays, reorders, repeats and loses messages, and can be cut."""

from collections import Counter, defaultdict

from actorcomm.cluster import wire
from actorcomm.protocol.epochs import Decided, Envelope, Handover

CONTROL, PAYLOAD, REJECTS = "control", "payload", "rejects"
LONGEST_DELAY_S, LONGEST_DETOUR_S = 0.15, 1.5


class Network:
    def __init__(self, world):
        self._world, self._random = world, world.rng.random
        self.loss = world.rng.choice([0, 0, 0, 0.02])
        self.storms = 0  # In one, messages are slow, lost and repeated, and the nodes' clocks race.
        self._encodes = world.rng.random() < 0.02
        self._cuts = Counter()  # by layer, and the hosts of the sender and the receiver
        self._held_up, self._gets_out = [], defaultdict(lambda: self._random() < 0.4)

    def cut(self, layers, pairs, seconds):
        cuts = Counter((layer, a.host, b.host) for layer in layers for a, b in pairs)
        self._cuts += cuts
        self._world.after(seconds, self._heal, cuts)

    def is_cut(self, layer, sender, receiver):
        return bool(self._cuts) and (layer, sender.host, receiver.host) in self._cuts

    @property
    def is_split(self):
        return bool(self._cuts)

    def hold_up(self, process, action, *arguments):
        """A payload is not lost in a cut. It comes when that is over."""
        self._held_up.append((process, action, arguments))

    def post(self, sender, receiver, envelope):
        if self._encodes:
            envelope = wire.decode(wire.encode(envelope), Envelope)
        is_closed = receiver.is_dead and not receiver.is_unplugged
        if is_closed or self.is_cut(REJECTS, sender, receiver):
            if not is_closed or not self.is_cut(CONTROL, receiver, sender):
                sender.after(self._world.lag(self._world.control_s), sender.refused, receiver.token)
        # A vote is hardest to get right when its outcome does not get around.
        elif not (self.storms and type(envelope.word) in (Decided, Handover)):
            self.carry(sender, receiver, receiver.hear, envelope)

    def carry(self, sender, receiver, take, message):
        world, random = self._world, self._random
        if self.is_cut(CONTROL, sender, receiver) or random() < self.loss:
            return
        if self.storms and random() < 0.1:
            receiver.after(random() * LONGEST_DETOUR_S, take, message)
        if not self.storms or random() < 0.7:
            delay = random() * LONGEST_DELAY_S if self.storms else world.lag(world.control_s)
            receiver.after(delay, self._arrive, sender, receiver, take, message)

    def _arrive(self, sender, receiver, take, message):
        # A node that is struck may have got its last messages out to some, and not to others.
        is_struck = sender.is_killed or self.is_cut(CONTROL, sender, receiver)
        if not is_struck or self._gets_out[sender.number, receiver.number]:
            take(message)

    def _heal(self, cuts):
        self._cuts -= cuts
        held_up, self._held_up = self._held_up, []
        for process, action, arguments in held_up:
            process.after(self._world.lag(self._world.payload_s), action, *arguments)
