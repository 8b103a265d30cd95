"""Reads TensorBoard's event files."""

import struct

from tensorboardX.proto.event_pb2 import Event


def scalars(folder):
    """Each tag's (step, value) pairs, in the order written."""
    found = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        data = path.read_bytes()
        while data:  # a record is a length, its checksum, an event and its checksum
            end = 12 + struct.unpack_from("<Q", data)[0]
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found
