"""The versions of a tunings file."""

import json
from typing import Any

TUNINGS_VERSION = 3


def parse_tunings(data: bytes) -> Any:
    """Every earlier version comes back as the current one."""
    stored = json.loads(data)
    records = stored.get("records") if isinstance(stored, dict) else None
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise ValueError("its records are malformed")
    if stored.get("version") in (1, 2):
        stored["version"] = TUNINGS_VERSION
        for record in records.values():
            if "form" in record:  # version 1
                record["variant"] = record.pop("form")
            if record.get("variant") == "register":
                record["tile_depth"] = record.get("tile_depth") or 32
    return stored
