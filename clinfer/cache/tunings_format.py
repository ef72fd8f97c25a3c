"""The versions of a tunings file."""

import json
from typing import Any

TUNINGS_VERSION = 2


def parse_tunings(data: bytes) -> Any:
    """Version 1, which calls a choice's variant its `form`, comes back as the current one."""
    stored = json.loads(data)
    records = stored.get("records") if isinstance(stored, dict) else None
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise ValueError("its records are malformed")
    if stored.get("version") == 1:
        stored["version"] = TUNINGS_VERSION
        for record in records.values():
            if "form" in record:
                record["variant"] = record.pop("form")
    return stored
