"""A Pack through a Qwen2-VL, Qwen2.5-VL or Qwen3-VL model: the only model-specific part of the actor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from rldata.batching.pack import Pack
from rldata.parallel import Segments, slice_bounds

Patches = Callable[[Tensor, torch.device], Tensor]  # uint8 pixels to float [patches, width]


def hidden_states(
    model: PreTrainedModel, pack: Pack, patches: Patches, enter_tower: bool, group: ProcessGroup | None
) -> Tensor:
    """[tokens, hidden size] for this rank's slice of the pack."""
    device = model.device
    embeddings = model.get_input_embeddings()(pack.input_ids.to(device))
    deepstack: dict[str, Any] = {}
    if enter_tower:
        output, rows, places = _run_tower(model, pack, patches, group)
        # Even with no rows, the features stay in the graph, so the backward pass enters the tower too.
        embeddings = embeddings.index_copy(0, places, output.pooler_output[rows].to(embeddings.dtype))
        if layers := output.get("deepstack_features"):
            mask = torch.zeros(len(embeddings), dtype=torch.bool, device=device).index_fill(0, places, True)
            deepstack = {"visual_pos_masks": mask[None], "deepstack_visual_embeds": [layer[rows] for layer in layers]}
    hidden: Tensor = model.get_decoder()(
        inputs_embeds=embeddings[None],
        position_ids=pack.position_ids[:, None].to(device),
        segments=Segments(pack.lengths, group, device),
        **deepstack,
    ).last_hidden_state
    return hidden[0]


def _run_tower(
    model: PreTrainedModel, pack: Pack, patches: Patches, group: ProcessGroup | None
) -> tuple[Any, Tensor, Tensor]:
    """One call for all the media that reach into this rank's slice: its output, the rows wanted, and their places."""
    device, config = model.device, model.config.vision_config
    merge = config.spatial_merge_size
    start, stop = slice_bounds(len(pack.input_ids), group)
    here = (pack.vision_index >= start) & (pack.vision_index < stop)
    medium_of_token = torch.repeat_interleave(pack.grids.prod(1) // merge**2)
    needed = medium_of_token[here].unique()
    media, grids = [pack.media[index] for index in needed.tolist()], pack.grids[needed]
    if not media:  # FSDP pairs collectives by order, so this rank enters the tower with the smallest image
        side = merge * config.patch_size
        media, grids = [torch.zeros(3, side, side, dtype=torch.uint8)], torch.tensor([[1, merge, merge]])
    pixels = torch.cat([patches(medium, device) for medium in media])
    output = model.base_model.visual(pixels, grid_thw=grids.to(device))
    rows = here[torch.isin(medium_of_token, needed)].nonzero()[:, 0]
    return output, rows.to(device), pack.vision_index[here].to(device)
