"""Family: how one kind of model turns a Record into a Plan, a Sample and model inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any, ClassVar

import torch
import xxhash

from rldata.config import DataConfig
from rldata.errors import ConfigError, RLDataError, RowError
from rldata.families.chat import Chat
from rldata.families.load import load_medium
from rldata.families.plan import Loaded, MediaPlan, Plan, Response, Sample
from rldata.media.refs import MediaRef
from rldata.records.record import Message, Record, media_of

Device = torch.device | str | None
MEDIA_SETTINGS = ("min_pixels", "max_pixels", "video_fps", "max_frames", "resize")


class MediaInputs:
    """Makes a row's media keys. It travels with every Batch, so it holds as little as it can."""

    token_keys: tuple[str, ...] = ()  # keys that the processor gives text rows too, as zeros
    gives_positions = True  # false where only the model itself can work out its positions

    def __call__(self, row: Loaded, device: Device = None) -> dict[str, torch.Tensor]:
        return {}

    def check(self, row: Loaded) -> None:
        """Raise unless the row's vision tokens and its pixels belong together."""
        if len(row.media) != len(row.plan.media):
            raise RLDataError(f"the tokens stand for {len(row.plan.media)} media, but {len(row.media)} have pixels")


class Family:
    """As it stands, the family of text-only models. One with vision overrides `plan_medium` and `expand`."""

    has_vision: ClassVar[bool] = False
    packs: ClassVar[bool] = False  # whether the actor can run it padding-free
    honours: ClassVar[tuple[str, ...]] = ()  # which of MEDIA_SETTINGS take effect

    def __init__(self, processor: Any, model_config: Any, settings: DataConfig) -> None:
        self.processor, self.model_config, self.settings = processor, model_config, settings
        self.tokenizer = getattr(processor, "tokenizer", processor)
        for key in MEDIA_SETTINGS:
            if key not in self.honours and getattr(settings, key) != DataConfig.model_fields[key].default:
                raise ConfigError(f"data.{key} would have no effect with {type(processor).__name__}. Remove it.")
        # The tokenizer renders twice as fast; a processor of unknown kind may have its own way.
        renderer = self.tokenizer if self.packs else processor
        self.chat = Chat(processor, renderer, settings.apply_chat_template_kwargs, typed_parts=self.has_vision)
        self.encoder = self.chat.encoder
        self.media_inputs = MediaInputs()
        self.has_mrope = model_config is not None and "mrope" in str(model_config.get_text_config().to_dict())
        pad, eos = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        if pad is None and eos is None:
            raise ConfigError("The tokenizer has neither a pad token nor an EOS token. Set its pad_token.")
        self.pad_token_id: int = eos if pad is None else pad
        self.placeholder_ids = tuple(sorted(self.encoder.media_tokens.values()))

    def plan(self, record: Record) -> Plan:
        return self.plan_all([record])[0]

    def plan_all(self, records: Sequence[Record]) -> list[Plan]:
        """The one function that plans rows, for the length index and for the loader alike.

        It takes all the rows through a stage before the next, which keeps that stage in the CPU's caches.
        """
        refs = [record.media for record in records]
        media = [tuple(map(self.plan_medium, row)) for row in refs]
        texts = [self.chat.prompt(record) for record in records]
        ids = [self.encode(text) for text in texts]
        return list(map(self._with_pair, map(self.expand, texts, ids, refs, media), records))

    def load(self, record: Record, plan: Plan) -> Sample:
        return Sample(plan, tuple(map(load_medium, record.media, plan.media)), record)

    def tool_turn(self, record: Record, history: Sequence[Message], turn: Sequence[Message], last_id: int) -> Response:
        """What follows the policy's last token: the end of its turn, `turn`, and the opening of its next."""
        refs = media_of(turn)
        media = tuple(map(self.plan_medium, refs))
        text = self.chat.after_policy(record, history, turn)
        if (closer := self.tokenizer.convert_ids_to_tokens(last_id)) in self.encoder.control_tokens:
            text = text.removeprefix(closer)
        plan = self.expand(text, self.encoder.encode(text), refs, media)
        return Response(plan, tuple(map(load_medium, refs, media)), (False,) * len(plan))

    def plan_medium(self, ref: MediaRef) -> MediaPlan:
        cause = "the row has media, but there is only a tokenizer, which cannot take images or video"
        raise RowError(cause, "Use a vision-language model's processor, remove the media", "media without vision")

    def encode(self, prompt: str) -> list[int]:
        return self.encoder.encode(prompt)  # the template writes any BOS itself

    def expand(self, text: str, prompt_ids: list[int], refs: Sequence[MediaRef], media: tuple[MediaPlan, ...]) -> Plan:
        """The plan for rendered text and its ids, in which each medium has one placeholder."""
        return Plan(prompt_ids, prompt_ids, mrope=self.has_mrope, text=text)

    def _with_pair(self, plan: Plan, record: Record) -> Plan:
        if record.pair is None:
            return plan
        chosen, rejected = (self.encoder.encode(self.chat.reply(record, reply)) for reply in record.pair)
        return replace(plan, pair=(chosen, rejected))

    def fingerprint(self) -> list[Any]:
        """All that decides a record's length."""
        self.encoder.encode("")  # clears the padding and truncation state, which the serialised form includes
        parts = (getattr(self.processor, name, None) for name in ("image_processor", "video_processor"))
        return [
            type(self).__qualname__,
            version("transformers"),
            xxhash.xxh3_128_hexdigest(self.tokenizer.backend_tokenizer.to_str().encode()),
            sorted(self.encoder.control_tokens),
            self.tokenizer.special_tokens_map,
            self.chat.template,
            self.chat.example,
            [part.to_json_string() for part in parts if part is not None],
            {key: value for key, value in sorted(vars(self.processor).items()) if isinstance(value, int)},
            self.settings.model_dump(include={*MEDIA_SETTINGS, "stable_size", "apply_chat_template_kwargs", "tools"}),
        ]
