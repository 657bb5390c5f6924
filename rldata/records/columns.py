"""Which of a row's columns holds the prompt, the media and the answer."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rldata.config import RowKeys
from rldata.config.section import suggestion
from rldata.errors import ConfigError

# The usual names, in tiers: a later tier counts only where no name of an earlier one is there.
_USUAL: dict[str, list[tuple[str, ...]]] = {
    "prompt_key": [("prompt", "messages", "conversations", "conversation", "problem", "question")],
    "image_key": [("images", "image"), ("image_path", "image_paths", "image_url", "image_urls", "image_file", "img")],
    "video_key": [("videos", "video"), ("video_path", "video_paths", "video_url", "video_urls", "video_file")],
    "answer_key": [("reward_model",), ("answer", "solution", "ground_truth"), ("answers", "final_answer")],
}
MEDIA_NAMES = frozenset(name for key in ("image_key", "video_key") for tier in _USUAL[key] for name in tier)


@dataclass(frozen=True)
class Columns:
    """Each field is a column's name as the row spells it, or None."""

    prompt: str | None
    image: str | None
    video: str | None
    answer: str | None  # may be a dotted path into a struct
    typed_path: tuple[str, str] | None  # Video-R1's `path` and `data_type`
    verl: bool  # verl gives the model the prompt column and nothing else
    named: dict[str, str]  # the filled columns by their lower-case names
    unused_media: tuple[str, ...]

    def describe(self) -> list[str]:
        chosen = {"prompt": self.prompt, "images": self.image, "videos": self.video, "answer": self.answer}
        words = [f'{role} from "{column}"' for role, column in chosen.items() if column]
        if self.typed_path:
            words.append('media from "{}" by "{}"'.format(*self.typed_path))
        extras = ("chosen", "rejected", "tools") + (() if self.verl else ("system", "options"))
        return words + [f'{role} from "{self.named[role]}"' for role in extras if role in self.named]


def choose_columns(
    keys: Sequence[str], filled: Sequence[str], own: RowKeys, shared: RowKeys, name: str, in_file: Callable[[str], bool]
) -> Columns:
    """Decide for a row with `keys`, of which `filled` hold something.

    `own` are the source's settings and `shared` those under `data`. `in_file` says whether any row has a column.
    """
    named = {key.strip().lower(): key for key in filled}
    has_prompt = any(key.strip().lower() == "prompt" for key in keys)
    verl = "reward_model" in named and (has_prompt or own.prompt_key is not None)

    def usual(setting: str) -> list[str]:
        tiers = _USUAL[setting]
        if setting == "prompt_key" and has_prompt and (verl or "chosen" in named):
            tiers = [("prompt",)]  # such files often keep their raw columns too
        if setting == "image_key" and name.rpartition("/")[2].startswith("metadata."):
            tiers = [*tiers, ("file_name",)]  # the hub's image folders
        matches = ([key for key in filled if key.strip().lower() in tier] for tier in tiers)
        return next(filter(None, matches), [])

    def choose(setting: str) -> str | None:
        wanted: str | None = getattr(own, setting)
        found = usual(setting)
        if wanted is None:
            if len(found) > 1:
                readings = " or ".join(f'"{key}"' for key in found)
                raise ConfigError(
                    f"{name}: the {setting.removesuffix('_key')} could be {readings}. "
                    f"Set data.{setting}, or {setting} on this source, to the right one."
                )
            if not found and setting == "answer_key":  # [] is an answer, to "find all the boxes"
                found = [key for key in keys if key.strip().lower() in _USUAL[setting][1]]
            return found[0] if found else None
        column = wanted.partition(".")[0] if setting == "answer_key" and wanted not in keys else wanted
        optional = setting in ("image_key", "video_key") and wanted == getattr(shared, setting)
        if column in keys or in_file(column):
            return wanted
        if optional and not found and not difflib.get_close_matches(column.lower(), map(str.lower, keys), cutoff=0.8):
            return None  # a text-only source beside one with such media
        hint = f'It has "{found[0]}".' if found else suggestion(column, keys)
        raise ConfigError(
            f'{name} has no column "{column}", which {setting} names. {hint} Set {setting} on this source.'
        )

    prompt, image, video, answer = map(choose, _USUAL)
    # A column that a setting gave one role does not also play its usual one.
    image = None if own.image_key is None and image in (own.video_key, own.prompt_key, own.answer_key) else image
    video = None if own.video_key is None and video in (own.image_key, own.prompt_key, own.answer_key) else video
    typed_path = None
    if "path" in named and "data_type" in named:
        path = named["path"]
        if path in (image, video) or not (image in filled or video in filled):
            typed_path, image, video = (path, named["data_type"]), None, None
    empty_media = tuple(key for key in keys if key not in filled and key.strip().lower() in MEDIA_NAMES)
    return Columns(prompt, image, video, answer, typed_path, verl, named, empty_media)
