"""What a saved position depends on. It is made of content alone, so data may move between a save and a resume."""

from typing import Any

import xxhash

from rldata.dataset.dataset import PromptRows
from rldata.families.family import MEDIA_SETTINGS

ROW_KEYS = {"prompt_key", "image_key", "video_key", "answer_key", "weight"}
# These count only through the rows and lengths that they lead to; they are saved to explain a change.
LENGTH_KEYS = {*MEDIA_SETTINGS, "max_prompt_length", "filter_overlong_prompts", "truncation", "max_samples"}


def fingerprint(dataset: PromptRows[Any]) -> dict[str, Any]:
    shelf = dataset.shelf
    files = [
        {
            "name": file.name.rpartition("/")[2],
            "digest": file.digest,
            "rows": len(file),
            "keys": shelf.sources[owner].model_dump(include=ROW_KEYS, exclude_none=True)
            | ({"format_prompt": parser.template} if parser.template else {}),
        }
        for file, owner, parser in zip(shelf.files, shelf.owners, shelf.parsers, strict=True)
    ]
    lengths = dataset.lengths.clip(max=dataset.settings.max_prompt_length)
    return {
        "files": files,
        "kept": len(dataset.rows),
        "rows": xxhash.xxh3_128_hexdigest(dataset.rows.astype("<i8").tobytes()),
        "lengths": xxhash.xxh3_128_hexdigest(lengths.astype("<i4").tobytes()),
        "settings": dataset.settings.model_dump(include=LENGTH_KEYS),
    }


def changed_values(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    keys = sorted(saved.keys() | now.keys())
    return [
        f"{key} was {saved.get(key)!r} and is now {now.get(key)!r}" for key in keys if saved.get(key) != now.get(key)
    ]


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if len(saved["files"]) != len(now["files"]):
        before, after = (", ".join(file["name"] for file in state["files"]) for state in (saved, now))
        return [f"the files were {before} and are now {after}"]
    found = []
    for old, new in zip(saved["files"], now["files"], strict=True):
        if old["digest"] != new["digest"]:
            what = "its content has changed" if old["name"] == new["name"] else f"it stands where {old['name']} stood"
            found.append(f"{new['name']}: {what} ({old['rows']} rows then, {new['rows']} now)")
        found += [f"{new['name']}: {change}" for change in changed_values(old["keys"], new["keys"])]
    if found or (saved["rows"], saved["lengths"]) == (now["rows"], now["lengths"]):
        return found
    kept = f"other rows are kept ({saved['kept']} then, {now['kept']} now)"
    causes = changed_values(saved["settings"], now["settings"])
    guess = "the media files, the tokenizer, a template or edit_row has changed"
    return ["prompt lengths differ" if saved["rows"] == now["rows"] else kept, *(causes or [guess])]
