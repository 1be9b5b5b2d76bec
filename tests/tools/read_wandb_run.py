"""Read an offline W&B run (wandb 0.32 has no DataStore class any more)."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7  # LevelDB log: crc32, length, type (1 full, 2 first, 3 middle, 4 last)


def records(path):
    data = Path(path).read_bytes()
    assert data[:4] == b":W&B"
    pos, payload = HEADER, b""
    while pos + HEADER <= len(data):
        if (left := BLOCK - pos % BLOCK) < HEADER:
            pos += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, pos)
        pos += HEADER + size
        if pos > len(data):  # writer was killed mid-record
            return
        payload += data[pos - size : pos]
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def to_dict(items):
    out = {}
    for item in items:
        *parents, last = item.nested_key or [item.key]
        node = out
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = json.loads(item.value_json)
    return out


def read_run(run_dir):
    """Return (config, history). A media entry's "path" is relative to run_dir/files."""
    (path,) = Path(run_dir).glob("run-*.wandb")
    config, history = {}, []
    for record in records(path):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            config |= to_dict(record.run.config.update)
        elif kind == "config":
            config |= to_dict(record.config.update)
        elif kind == "history":
            history.append(to_dict(record.history.item))
    return config, history
