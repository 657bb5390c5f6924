"""The rows of verl 0.7 and later: messages, which verl's agent loop renders and tokenises itself."""

from __future__ import annotations

from typing import Any

import torch
from PIL import Image

from rldata.adapters.verl.media import PlannedVideo, Video, image_part, media_in
from rldata.adapters.verl.rows import Row, VerlRows
from rldata.errors import RowError
from rldata.families.load import load_medium
from rldata.media.refs import VideoRef


class RLHFChatDataset(VerlRows):
    """`raw_prompt` holds media at sizes that the processor keeps, so verl arrives at our length."""

    gives_messages = True

    def __getitem__(self, index: int) -> Row:
        index = int(self.epoch[index])
        if self.settings.on_bad_row == "drop":  # only here can another row stand in, so clips too are tried now
            sample = self.sample(index)
            record, plan, decoded = sample.record, sample.plan, sample.media
        else:
            (record, plan), decoded = self.planned(index), ()
        parts = []
        try:
            for place, (ref, medium) in enumerate(zip(record.media, plan.media, strict=True)):
                if isinstance(ref, VideoRef):
                    parts.append({"type": "video", "video": PlannedVideo(ref, medium, record.origin)})
                else:
                    parts.append(image_part(decoded[place] if decoded else load_medium(ref, medium)))
        except RowError as error:
            raise error.at(record.origin) from error.__cause__
        return self.columns_of(record) | {
            "raw_prompt": self.messages_of(record, parts, typed=bool(parts)),
            "dummy_tensor": torch.zeros(1, dtype=torch.uint8),  # a DataProto needs one tensor
        }

    @classmethod
    async def process_vision_info(
        cls, messages: list[Row], image_patch_size: int, config: Any
    ) -> tuple[list[Image.Image] | None, list[Video] | None]:
        """verl calls this once a rollout, in a worker that has no dataset. Absent media is None."""
        return await media_in(messages, image_patch_size, config)

    @classmethod
    async def process_multi_modal_info(
        cls, messages: list[Row], image_patch_size: int, config: Any
    ) -> tuple[list[Image.Image] | None, list[Video] | None, None]:
        """The hook's name from verl 0.8 on. The third item is audio."""
        return *await cls.process_vision_info(messages, image_patch_size, config), None
