"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: the fast path, planned from headers alone."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from rldata.config import DataConfig
from rldata.errors import ConfigError, RowError
from rldata.families.family import MEDIA_SETTINGS, Family
from rldata.families.plan import MediaPlan, Plan
from rldata.families.positions import Span
from rldata.families.qwen_inputs import QwenInputs, uses_pillow
from rldata.families.qwen_sizes import Limits, Sizer, limits_of, padded
from rldata.media.image import probe_image
from rldata.media.limits import check_decoded_size
from rldata.media.refs import ImageRef, MediaRef, Size
from rldata.media.video import probe_video, select_frames


class QwenFamily(Family):
    """Qwen2-VL, in which a video advances one position a grid step."""

    has_vision = packs = True
    honours = MEDIA_SETTINGS
    gives_seconds = False
    media_inputs: QwenInputs

    def __init__(self, processor: Any, model_config: Any, settings: DataConfig) -> None:
        super().__init__(processor, model_config, settings)
        images = processor.image_processor
        bicubic = images.resample == Image.Resampling.BICUBIC
        if not (bicubic and images.do_resize and images.do_rescale and images.do_normalize):
            raise ConfigError("The image processor must resize (bicubic), rescale and normalise, as Qwen's do.")
        token_ids = {kind: getattr(processor, f"{kind}_token_id") for kind in ("image", "video")}
        self._kinds = {id_: kind for kind, id_ in token_ids.items()}
        self.media_inputs = QwenInputs(processor, token_ids, self.gives_seconds)
        self.sizer = Sizer(images.patch_size * images.merge_size, settings)
        self.image_limits, self._resizes_by_pillow = limits_of(images), uses_pillow(images)

    def expand(self, text: str, prompt_ids: list[int], refs: Sequence[MediaRef], media: tuple[MediaPlan, ...]) -> Plan:
        shown = [self._kinds[id_] for id_ in prompt_ids if id_ in self._kinds]
        if shown != [plan.kind for plan in media]:
            cause = f"the row has {len(media)} media, but the model's chat template shows {len(shown)}"
            raise RowError(cause, "Put the media in a user turn", "chat template")
        if not media:
            return Plan(prompt_ids, prompt_ids, mrope=True, text=text)
        ids, shapes = self.lay_out(text, prompt_ids, media)
        places = [place for place, id_ in enumerate(ids) if id_ in self._kinds]
        input_ids: list[int] = []
        spans, done = [], 0
        for place, shape in zip(places, shapes, strict=True):
            input_ids += ids[done:place]
            spans.append(shape._replace(start=len(input_ids)))
            input_ids += [ids[place]] * shape.stop
            done = place + 1
        return Plan(input_ids + ids[done:], prompt_ids, media, tuple(spans), mrope=True, text=text)

    def lay_out(self, text: str, prompt_ids: list[int], plans: Sequence[MediaPlan]) -> tuple[list[int], list[Span]]:
        """Ids with one placeholder a span, and each span as if it started at 0."""
        return prompt_ids, [self.span_of(plan) for plan in plans]

    def span_of(self, plan: MediaPlan) -> Span:
        assert plan.grid is not None
        steps, rows, columns = plan.grid
        merge = self.media_inputs.merge_size
        return Span(0, steps, rows // merge, columns // merge, plan.kind == "video")

    def frame_limits(self, frames: int) -> Limits:
        """The processor's own limits on one frame of a clip."""
        return limits_of(self.processor.video_processor)

    def plan_medium(self, ref: MediaRef) -> MediaPlan:
        if isinstance(ref, ImageRef):
            source = probe_image(ref)
            first, size = self.sizer.image(ref, padded(source), self.image_limits)
            stable = self.sizer.is_kept(size, self.image_limits)
            by_pillow = ((first,) if first else ()) + ((size,) if self._resizes_by_pillow else ())
            return MediaPlan("image", source, size, self._grid(1, size), None, None, padded(source), by_pillow, stable)
        info = probe_video(ref)
        frames = select_frames(ref, info, fps=self.settings.video_fps, max_frames=self.settings.max_frames)
        count, temporal = len(frames.frames_indices), self.media_inputs.temporal_patch_size
        size = self.sizer.frame(ref, padded(info.size), count, self.frame_limits(count))
        grid, seconds = self._grid(count // temporal, size), temporal / frames.sampled_fps
        stable = self.sizer.is_kept(size, self.frame_limits(count))
        return MediaPlan("video", info.size, size, grid, frames, seconds, padded(info.size), (), stable)

    def _grid(self, steps: int, size: Size) -> tuple[int, int, int]:
        check_decoded_size(steps * self.media_inputs.temporal_patch_size, size)
        return steps, size[0] // self.media_inputs.patch_size, size[1] // self.media_inputs.patch_size


class Qwen25Family(QwenFamily):
    """Qwen2.5-VL, in which a video's time positions follow its seconds."""

    gives_seconds = True

    def span_of(self, plan: MediaPlan) -> Span:
        span = super().span_of(plan)
        if plan.seconds_per_grid is None:
            return span
        seconds = torch.tensor(plan.seconds_per_grid)  # float32, as the model receives it
        return span._replace(time_step=float(self.model_config.vision_config.tokens_per_second * seconds))


class Qwen3Family(QwenFamily):
    """Qwen3-VL, in which each grid step of a video is a picture of its own after a written timestamp."""

    def frame_limits(self, frames: int) -> Limits:
        least, most = super().frame_limits(frames)  # these are for the whole clip
        return least / frames, most / frames

    def lay_out(self, text: str, prompt_ids: list[int], plans: Sequence[MediaPlan]) -> tuple[list[int], list[Span]]:
        videos = [plan for plan in plans if plan.frames]
        if not videos:
            return super().lay_out(text, prompt_ids, plans)
        token = self.processor.video_token
        frame = self.processor.vision_start_token + token + self.processor.vision_end_token
        first, *rest = (text if self._keeps_outer_pair else text.replace(frame, token)).split(token)
        # Tokenised in place, as the processor does: a timestamp can merge with the text before it.
        for plan, after in zip(videos, rest, strict=True):
            first += "".join(f"<{time:.1f} seconds>{frame}" for time in self._timestamps(plan)) + after
        spans = [span._replace(steps=1) for span in map(self.span_of, plans) for _ in range(span.steps)]
        return self.encoder.encode(first), spans

    @cached_property
    def _keeps_outer_pair(self) -> bool:
        """transformers 5.10 leaves the template's vision markers around a clip. A peer that calls it gets them too."""
        if not self.settings.stable_size:
            return False
        processor, metadata = self.processor, {"fps": 2.0, "total_num_frames": 2, "frames_indices": [0, 1]}
        text = processor.vision_start_token + processor.video_token + processor.vision_end_token
        clip = torch.zeros(2, 3, 64, 64, dtype=torch.uint8)
        ids = processor(text=[text], videos=[clip], video_metadata=[metadata], do_sample_frames=False)["input_ids"][0]
        return list(ids).count(processor.vision_start_token_id) > 1

    def _timestamps(self, plan: MediaPlan) -> list[float]:
        assert plan.frames is not None
        times = [index / plan.frames.fps for index in plan.frames.frames_indices]
        step = self.media_inputs.temporal_patch_size
        return [(first + last) / 2 for first, last in zip(times[::step], times[step - 1 :: step], strict=True)]
