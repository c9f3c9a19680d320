"""The scalars that a training run logged, from its TensorBoard event files."""

import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

RECORD_HEADER = struct.Struct("<QI")  # the length of a TFRecord's data, and the checksum of that length
CHECKSUM_BYTES = 4
MAX_SCALAR_EVENT_BYTES = 512

History = dict[str, dict[int, float]]
"""For each tag, its value by step."""


def read_training_history(run_directory: Path, tags: Collection[str]) -> History:
    """Return the values of `tags`, without those that were logged after the checkpoint from which the run resumed."""
    history: History = {tag: {} for tag in tags}
    for path in sorted(run_directory.glob("events.out.tfevents.*")):
        for event in _read_small_events(path):
            if event.session_log.status == SessionLog.START:
                for tag, values in history.items():
                    history[tag] = {step: value for step, value in values.items() if step < event.step}
            for value in event.summary.value:
                if value.tag in history:
                    history[value.tag][event.step] = value.simple_value
    return history


def _read_small_events(path: Path) -> Iterator[Event]:
    """Yield the events that may be scalars, up to the first truncated or corrupt one.

    TensorBoard's reader computes the checksum of every logged image in Python, which takes about a second for each MB.
    """
    file_size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
            length, _ = RECORD_HEADER.unpack(header)
            if file.tell() + length > file_size:
                return
            if length > MAX_SCALAR_EVENT_BYTES:
                file.seek(length, os.SEEK_CUR)
            else:
                try:
                    yield Event.FromString(file.read(length))
                except DecodeError:
                    return
            file.seek(CHECKSUM_BYTES, os.SEEK_CUR)
