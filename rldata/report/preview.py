"""`python -m rldata preview`: one self-contained page that shows rows as the model gets them."""

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch

from rldata.config import Config
from rldata.errors import LISTED_ROWS, ConfigError, RowError
from rldata.families.family import Family
from rldata.families.plan import MediaPlan
from rldata.media.pixels import to_pil
from rldata.report.audit import SourceRows, open_sources

BINS = 48
SHOWN_FRAMES = 16


def preview(config: Config, *, rows: Sequence[int] | None = None, output: str = "preview.html") -> None:
    """`rows` are places among each source's kept rows. By default: the first of each kind, and the longest."""
    sources, limit = open_sources(config), config.data.max_prompt_length
    most = max(len(source.indices) for source in sources)
    if missing := [row for row in rows or () if not 0 <= row < most]:
        raise ConfigError(f"--rows: there is no row {missing[0]}; the largest source keeps {most}, counted from 0.")
    sections = [
        {
            **source.figures(),
            "histogram": _histogram(source, limit),
            "bad_rows": [str(error) for error in source.bad_rows[:LISTED_ROWS]],
            "rows": [_row(source, place) for place in rows or _typical(source) if place < len(source.indices)],
        }
        for source in sources
    ]
    pages = jinja2.Environment(loader=jinja2.PackageLoader("rldata", "report"), autoescape=True)
    page = pages.get_template("preview.html").render(model=config.model.path, limit=limit, sources=sections)
    try:
        Path(output).write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"--output: cannot write {output}: {error.strerror}.") from None
    print(f"Wrote {output}")


def _typical(source: SourceRows) -> list[int]:
    entries = source.dataset.entries[source.indices]
    if not len(entries):
        return []
    kinds = np.stack([entries["source"], entries["images"].clip(max=2), entries["videos"].clip(max=1)], axis=1)
    firsts = sorted(np.unique(kinds, axis=0, return_index=True)[1].tolist())[:8]
    return sorted({*firsts, int(entries["length"].argmax())})


def _histogram(source: SourceRows, limit: int) -> dict[str, Any]:
    """Bars and the limit, in percent of the chart. The limit is on an edge, so no bar is half overlong."""
    lengths = source.lengths
    step = -(-max(limit, int(lengths.max(initial=0))) // (BINS - 2))
    edges = (limit % step or step) + step * np.arange(-1, BINS)
    counts = np.bincount(np.searchsorted(edges, lengths) - 1, minlength=BINS)
    bars = [
        {
            "x": 100 * place / BINS,
            "height": max(2.0, 100 * count / counts.max()),
            "label": f"{max(edges[place], 0) + 1} to {edges[place + 1]} tokens: {count} rows",
            "overlong": edges[place] >= limit,
        }
        for place, count in enumerate(counts)
        if count
    ]
    return {"bars": bars, "width": 90 / BINS, "limit": 100 * (limit - edges[0]) / step / BINS, "end": edges[-1]}


def _row(source: SourceRows, place: int) -> dict[str, Any]:
    try:
        sample = source.dataset.load(int(source.indices[place]))
    except RowError as error:
        return {"error": str(error)}
    family = source.dataset.family
    return {
        "record": sample.record,
        "tokens": len(sample),
        "media": list(map(_medium, sample.plan.media, sample.media)),
        "prompt": list(_folded(sample.plan.input_ids, family)),
        "replies": [family.tokenizer.decode(ids) for ids in sample.plan.pair or ()],
    }


def _folded(ids: list[int], family: Family) -> Iterator[tuple[str, str]]:
    """The ids decoded, as (kind, text). Control tokens are marked, so that typed ones can be told from them."""
    control = set(family.encoder.control_tokens.values())
    for token, group in itertools.groupby(ids, lambda id_: id_ if id_ in control else None):
        run = list(group)
        if token is None:
            yield "text", family.tokenizer.decode(run, clean_up_tokenization_spaces=False)
        elif len(run) > 1:
            yield "span", f"{family.tokenizer.convert_ids_to_tokens(token)} x {len(run)}"
        else:
            yield "control", family.tokenizer.convert_ids_to_tokens(token)


def _medium(plan: MediaPlan, pixels: torch.Tensor) -> dict[str, Any]:
    sizes = "{1}x{0} to {3}x{2}".format(*plan.source_size, *plan.size)
    if plan.frames is None:
        return {"caption": f"image, {sizes}", "pictures": [(_data_url(pixels, "PNG"), "")]}
    shown = np.unique(np.linspace(0, len(pixels) - 1, SHOWN_FRAMES).round().astype(int))
    times = np.array(plan.frames.frames_indices) / plan.frames.fps
    return {
        "caption": f"video, {sizes}, {len(pixels)} frames ({len(shown)} shown)",
        "pictures": [(_data_url(pixels[frame], "JPEG"), f"{times[frame]:.2f} s") for frame in shown],
    }


def _data_url(pixels: torch.Tensor, kind: str) -> str:
    to_pil(pixels).save(buffer := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
