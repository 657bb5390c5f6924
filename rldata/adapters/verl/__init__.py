"""Datasets that verl loads through `data.custom_cls`. They work without verl, and do not import it."""

from rldata.adapters.verl.chat import RLHFChatDataset
from rldata.adapters.verl.tensors import RLHFDataset, collate_fn

__all__ = ["RLHFChatDataset", "RLHFDataset", "collate_fn"]
