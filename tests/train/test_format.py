import json
import shutil
from pathlib import Path

import pytest

from rldata.config import load_config
from rldata.families.tiny import write_tiny_model
from rldata.train.loop import train
from tests.train.runs import lines

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
SHAPE = {"hidden_size": 4, "intermediate_size": 2, "num_hidden_layers": 1, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def test_a_checkpoint_of_format_1_goes_on_as_its_own_run_did(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURE.parents[2])
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "fixture"))
    write_tiny_model("model", "llama", seed=1, **SHAPE)  # other weights than the run began with
    monkeypatch.setattr("rldata.train.actor.weights_digest", lambda model: "0" * 32)  # which is not noticed
    train(load_config("config.yaml"))
    for line, expected in zip(lines("run"), json.loads(Path("expected.json").read_bytes()), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, abs=1e-5)
