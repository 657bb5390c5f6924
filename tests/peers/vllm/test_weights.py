"""vLLM's own model classes and `reload_weights` read the folder that the engine writes."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from rldata.families.table import family_for, load_processor
from rldata.families.tiny import write_tiny_model
from rldata.train.policy import load_model
from rldata.train.vllm_engine import write_weights
from tests.peers.vllm.server import FrontEnd


@pytest.fixture
def vllm_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        torch.ops._C, "gelu_quick", None, raising=False
    )  # Qwen2-VL looks up a kernel that it never runs

    def load(folder):
        config = FrontEnd(folder).vllm_config
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, (tmp_path / "store").as_uri(), 0, "gloo")
                initialize_model_parallel(1, 1)
            return config, get_model(vllm_config=config)

    yield load
    destroy_model_parallel()
    destroy_distributed_environment()


@pytest.mark.parametrize(("model_type", "tied"), [("qwen2_vl", False), ("qwen2_5_vl", True), ("qwen3_vl", False)])
def test_a_reload_gives_every_parameter_of_a_fresh_start(vllm_model, tmp_path, model_type, tied):
    old = write_tiny_model(tmp_path / "old", model_type, tie_word_embeddings=tied)
    new = write_tiny_model(tmp_path / "new", model_type, tie_word_embeddings=tied)
    processor, model_config = load_processor(old)
    family = family_for(processor, None, model_config)
    policy = load_model(str(old), family).requires_grad_(False)
    for parameter in policy.parameters():
        parameter += torch.rand_like(parameter)
    policy.save_pretrained(new)
    write_weights({name: tensor.clone() for name, tensor in policy.state_dict().items()}, family, tmp_path / "sent")

    (config, model), (_, fresh) = vllm_model(old), vllm_model(new)
    expected = dict(fresh.named_parameters())
    assert not any(tensor.equal(expected[name]) for name, tensor in model.named_parameters())
    with set_current_vllm_config(config):
        reload_weights(config, model, None, str(tmp_path / "sent"), True)
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)
