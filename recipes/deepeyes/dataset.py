"""Rows in verl's layout, with the recipe's system turn. rldata adds the tool's schema to that turn."""

from typing import Any

from rldata import PromptDataset, RowError
from rldata.records.messages import is_plain_text
from rldata.records.values import from_json_text

SYSTEM_PROMPT = (
    "You answer questions, most of them about a picture. Begin each turn by reasoning inside <think></think>. "
    "If a detail is too small to see, call the tool and wait for its result. "
    "When you know the answer, give it briefly inside <answer></answer>."
)


def with_system_turn(row: dict[str, Any]) -> dict[str, Any]:
    """The published system turn describes the tool in its own words, and would do so a second time."""
    prompt = row.get("prompt")
    turns = [{"role": "user", "content": prompt}] if is_plain_text(prompt) else from_json_text(prompt, '"prompt"')
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise RowError('the recipe needs messages or a question in "prompt"', "Use verl's layout", "no prompt")
    turns = [turn for turn in turns if turn.get("role") != "system"]
    info = from_json_text(row.get("extra_info"), '"extra_info"') or {}
    question = info.get("question") or "\n".join(_text(turn.get("content")) for turn in turns)  # for the judge
    system = {"role": "system", "content": SYSTEM_PROMPT}
    return row | {"prompt": [system, *turns], "extra_info": info | {"question": question}}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    return str((content.get("text") if isinstance(content, dict) else content) or "")


class DeepEyesDataset(PromptDataset):
    def edit_row(self, row: dict[str, Any]) -> dict[str, Any]:
        return with_system_turn(row)
