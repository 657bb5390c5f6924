"""`python -m rldata check`: what training would make of the data, with no weights loaded."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import xxhash
from PIL import Image
from tqdm import tqdm

from rldata.config import Config
from rldata.dataset.bad_rows import as_dict
from rldata.errors import LISTED_ROWS, RowError
from rldata.media.files import name_of, open_file
from rldata.media.refs import HttpFile, MediaRef
from rldata.records.record import Record
from rldata.report.audit import SourceRows, open_sources

logger = logging.getLogger(__name__)

CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def check(config: Config, *, decode: bool = False, as_json: bool = False) -> int:
    """Prints the report, and returns the exit status: 1 if a row is bad or a split is empty."""
    sources = open_sources(config)
    overlap = Overlap()
    # Validation comes first, so that only its prompts are held in memory.
    reports = [_inspect(source, overlap, decode) for source in reversed(sources)][::-1]
    problems, kept = [], Counter[str]()
    for source, report in zip(sources, reports, strict=True):
        kept[source.split] += report["kept"]
        if source.weighted and not report["kept"]:
            problems.append(f"{source.path} has a weight, but none of its rows was kept.")
    problems += [f"No {split} rows are left." for split, rows in kept.items() if not rows]
    ok = not problems and not any(report["bad"] for report in reports)
    if 0 < kept["train"] < (size := config.data.train_batch_size) and not sources[0].weighted:
        logger.warning("To train on %d rows, lower data.train_batch_size from %d.", kept["train"], size)
    if as_json:
        print(json.dumps({"ok": ok, "problems": problems, "sources": reports}, indent=2))
    else:
        lines = [line for report in reports for line in _lines(report, config.data.max_prompt_length)]
        lines += problems
        # A file name or a quoted value must not be able to steer the terminal.
        print(CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], "\n".join(lines)))
    return 0 if ok else 1


class Overlap:
    """Finds training prompts that validation has too: the same text, and media with the same content."""

    def __init__(self) -> None:
        self._media_by_text: dict[Hashable, set[Hashable]] = defaultdict(set)

    def remember(self, record: Record) -> None:
        self._media_by_text[_text_of(record)].add(tuple(map(_content_of, record.media)))

    def has(self, record: Record) -> bool:
        media = self._media_by_text.get(_text_of(record))
        return media is not None and tuple(map(_content_of, record.media)) in media


def _text_of(record: Record) -> Hashable:
    return tuple((message.role, *message.text.split()) for message in record.messages)


def _content_of(ref: MediaRef) -> Hashable:
    source = ref.source
    if isinstance(source, tuple):
        return tuple(map(_content_of, source))
    if isinstance(source, HttpFile):
        return source.url
    content = xxhash.xxh3_128(repr([getattr(ref, "video_start", None), getattr(ref, "video_end", None)]).encode())
    if isinstance(source, Image.Image):
        content.update(source.tobytes())
    else:
        with open_file(source, name_of(source, "medium")) as file:
            while block := file.read(2**20):
                content.update(block)
    return content.digest()


def _inspect(source: SourceRows, overlap: Overlap, decode: bool) -> dict[str, Any]:
    dataset, bad, shared = source.dataset, list(source.bad_rows), []
    warnings: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for index in tqdm(source.indices.tolist(), desc="Checking", unit="row", delay=2, leave=False):
        try:
            record = dataset.record(index)
            if decode:
                dataset.load(index)
            if source.split == "val":
                overlap.remember(record)
            elif overlap.has(record):
                shared.append(str(record.origin))
        except RowError as error:
            bad.append(error.at(dataset.shelf.origin(int(dataset.rows[index]))))
            continue
        warnings.update(record.warnings)
        examples = dict.fromkeys(record.warnings, str(record.origin)) | examples
    report = source.figures()
    return report | {
        "kept": report["kept"] - (len(bad) - report["bad"]),
        "bad": len(bad),
        "also_in_validation": shared,
        "warnings": [{"text": text, "rows": rows, "first": examples[text]} for text, rows in warnings.items()],
        "bad_rows": [as_dict(error) for error in bad],
    }


def _lines(report: dict[str, Any], limit: int) -> Iterator[str]:
    def listing(values: dict[str, int]) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in values.items() if count) or "none"

    yield f"{report['split']}: {report['path']}"
    cut = f" ({report['truncated']} truncated)" if report["truncated"] else ""
    yield f"  rows     {report['kept']} kept{cut}, {report['overlong']} overlong, {report['bad']} bad"
    yield f"  media    {listing(report['media'])}"
    yield f"  tokens   {listing(report['lengths'])} (limit {limit})"
    yield f"  answers  {report['without_answer']} rows have none"
    if shared := report["also_in_validation"]:
        yield f"  warning  {len(shared)} prompts occur in validation too; the first is {shared[0]}"
    for warning in report["warnings"]:
        yield f"  warning  {warning['rows']} rows: {warning['text']}; the first is {warning['first']}"
    for row in report["bad_rows"][:LISTED_ROWS]:
        yield f"  bad      {row['where']}: {row['cause']}. {row['fix']}, or set data.on_bad_row=drop."
    if report["bad"] > LISTED_ROWS:
        yield f"  bad      ... and {report['bad'] - LISTED_ROWS} more; --json lists them all."
