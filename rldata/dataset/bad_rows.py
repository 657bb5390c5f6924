"""What data.on_bad_row=drop leaves behind: counts in the log, and a list in a file."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rldata.cache import Cache
from rldata.errors import RowError

logger = logging.getLogger(__name__)


def as_dict(error: RowError) -> dict[str, Any]:
    place = {"where": str(error.origin), **asdict(error.origin)} if error.origin else {}
    return {**place, "kind": error.kind, "cause": error.cause, "fix": error.fix}


def count_by_kind(errors: Sequence[RowError]) -> str:
    return ", ".join(f"{kind}: {count}" for kind, count in Counter(error.kind for error in errors).most_common())


def report_dropped(errors: Sequence[RowError], cache: Cache, name: str) -> None:
    with cache.lock(name), cache.writing(name) as path:
        path.write_text("".join(json.dumps(as_dict(error)) + "\n" for error in errors))
    where = cache.writable_folder / name
    logger.warning("Dropped %d bad rows (%s). They are listed in %s.", len(errors), count_by_kind(errors), where)


def report_replaced(error: RowError, cache: Cache, name: str) -> None:
    """Adds a row that failed only when it was decoded. Any worker may meet it, in every epoch."""
    path: Path = cache.writable_folder / name
    line = json.dumps(as_dict(error)) + "\n"
    with cache.lock(name), path.open("a+") as listed:
        listed.seek(0)
        if line not in listed.readlines():
            listed.write(line)
    logger.warning("%s: %s. Another row takes its place; see %s.", error.origin, error.cause, path)
