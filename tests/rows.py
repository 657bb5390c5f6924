"""Small rows and files for tests."""

import base64
import io
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def png(height, width, seed=0):
    buffer = io.BytesIO()
    noise(height, width, seed).save(buffer, "PNG")
    return buffer.getvalue()


def verl_row(text, images=(), videos=(), answer="1", source="test"):
    """A medium is bytes, a path, or a dict in verl's form."""

    def item(medium, kind):
        if isinstance(medium, dict):
            return medium
        return {"bytes": medium} if isinstance(medium, bytes) else {kind: str(medium)}

    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": text}],
        "images": [item(image, "image") for image in images],
        "videos": [item(video, "video") for video in videos],
        "reward_model": {"style": "rule", "ground_truth": answer},
    }


def write_parquet(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return str(path)


def write_jsonl(path, rows):
    def as_json(value):
        if isinstance(value, bytes):
            return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
        if isinstance(value, dict):
            return {"path" if key == "bytes" else key: as_json(item) for key, item in value.items()}
        return [as_json(item) for item in value] if isinstance(value, list | tuple) else value

    path.write_text("".join(json.dumps(as_json(row)) + "\n" for row in rows))
    return str(path)


def make_dataset(processor, rows, tmp_path, **data_keys):
    from rldata import PromptDataset

    return PromptDataset(write_jsonl(tmp_path / f"{uuid.uuid4().hex}.jsonl", rows), processor, data_keys)


def make_samples(processor, rows, tmp_path, **data_keys):
    dataset = make_dataset(processor, rows, tmp_path, **data_keys)
    return [dataset[index] for index in range(len(dataset))]
