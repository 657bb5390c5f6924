"""Small files with the columns of the published datasets."""

from pathlib import Path

from tests.rows import png, write_parquet

ROOT = Path(__file__).parents[2]
ZOOMS = ([12, 20, 70, 48], [100, 60, 84, 28])  # on the 112x84 picture that the policy sees; the second is inverted
MAX_PIXELS = 112 * 84


def deepeyes_file(folder):
    """Rows 0 and 2 have a picture of 448x336; rows 1 and 3 are text."""
    rows = []
    for index in range(4):
        has_image, question = index % 2 == 0, f"Is flag {index} red?"
        prompt = [("system", "The published system turn."), ("user", "<image>\n" * has_image + question)]
        rows.append(
            {
                "data_source": "vstar" if has_image else "text",
                "prompt": [{"role": role, "content": content} for role, content in prompt],
                "images": [{"bytes": png(336, 448, index), "path": None}] * has_image,
                "env_name": "visual_toolbox_v2",
                "reward_model": {"style": "model", "ground_truth": "Yes, the flag is red."},
                "extra_info": {"question": question if has_image else None, "index": str(index)},
            }
        )
    return write_parquet(folder / "deepeyes.parquet", rows)


def geometry3k_file(folder):
    rows = [
        {"images": [{"bytes": png(56, 84, n), "path": None}], "problem": "<image>Find $x$.", "answer": "2 \\sqrt { 3 }"}
        for n in range(6)
    ]
    return write_parquet(folder / "geometry3k.parquet", rows)


def gsm8k_file(folder):
    rows = [{"question": f"What is {n} + 1?", "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}"} for n in range(6)]
    return write_parquet(folder / "gsm8k.parquet", rows)
