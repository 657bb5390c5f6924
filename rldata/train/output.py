"""The run's folder: who may write there, whether a run in it can go on, and the final model."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GenerationConfig
from transformers.utils.hub import cached_file

from rldata.config import Config
from rldata.errors import ConfigError
from rldata.families.table import load_processor
from rldata.train.actor import Actor
from rldata.train.checkpoint import Checkpoints, Progress
from rldata.train.mesh import Ranks

logger = logging.getLogger(__name__)

FINAL = "final"
GENERATION = "generation_config.json"
CHOICES = "To start afresh, set another trainer.output_dir. To go on anyway, set trainer.force_resume=true."


@contextmanager
def claimed(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Holds the folder for this run alone. A collective."""
    with ExitStack() as stack:
        if ranks.rank == 0:
            ours = any(os.path.exists(folder / name) for name in (".lock", "checkpoints"))
            if not ours and os.path.exists(folder / "metrics.jsonl"):
                raise ConfigError(f"trainer.output_dir: {folder}/metrics.jsonl would be overwritten. Choose another.")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                # Unlike flock, this lock is not inherited by loader workers, which outlive a killed run for a while.
                fcntl.lockf(stack.enter_context(open(folder / ".lock", "wb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"trainer.output_dir: another run is using {folder}. Choose another.") from None
            except OSError as error:
                raise ConfigError(f"trainer.output_dir: cannot write to {folder}: {error.strerror}.") from None
        ranks.barrier()
        if not (folder / ".lock").exists():
            raise ConfigError(f"trainer.output_dir: rank {ranks.rank} does not see {folder}. All nodes must share it.")
        yield


def resume(config: Config, checkpoints: Checkpoints, loader: StatefulDataLoader) -> Progress | None:
    """Puts the loader where the last checkpoint left it, and returns its progress. No weights are read."""
    folder, forced = Path(config.trainer.output_dir), config.trainer.force_resume
    saved = checkpoints.latest()
    if saved is None:
        if (folder / FINAL).exists():
            raise ConfigError(
                f"trainer.output_dir: {folder / FINAL} would be overwritten, and there is no checkpoint to resume. "
                "Move it away, or choose another folder."
            )
        return None
    refusal = f"Cannot resume from {checkpoints.path(saved.step)}."
    try:
        loader.load_state_dict(saved.loader, strict=not forced)
    except ConfigError as error:
        raise ConfigError(f"{refusal} {error}\n{CHOICES}") from None
    logger.info("Resuming from %s.", checkpoints.path(saved.step))
    for change in _changes(saved.config, config.model_dump(mode="json")):
        logger.info("Changed since that checkpoint: %s", change)
    return saved


def resume_weights(config: Config, checkpoints: Checkpoints, saved: Progress, actor: Actor) -> None:
    """A collective."""
    if saved.began_as != actor.began_as and not config.trainer.force_resume:
        raise ConfigError(
            f"Cannot resume from {checkpoints.path(saved.step)}. Its weights began as other ones than "
            f"{config.model.path} holds now.\n{CHOICES}"
        )
    checkpoints.load(actor, saved.step)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted(old.keys() & new.keys()):
        if isinstance(old[key], dict) and isinstance(new[key], dict) and not key.endswith(("kwargs", "by_source")):
            yield from _changes(old[key], new[key], f"{prefix}{key}.")
        elif old[key] != new[key]:
            yield f"{prefix}{key}, from {old[key]} to {new[key]}"


def save_final_model(config: Config, actor: Actor, ranks: Ranks) -> None:
    """A collective. Writes a folder for `from_pretrained`; files of the user's own in it stay."""
    # A tensor at a time, to rank 0's CPU: the whole in float32 may not fit on a GPU.
    weights = get_model_state_dict(actor.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if ranks.rank == 0:
        final = Path(config.trainer.output_dir, FINAL)
        partial = final.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        # transformers refuses to save some generation configs that it loads, such as top_k=1 without do_sample.
        actor.model.generation_config = GenerationConfig()
        actor.model.save_pretrained(partial, state_dict=weights)
        (partial / GENERATION).unlink(missing_ok=True)
        if original := cached_file(config.model.path, GENERATION, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(original, partial / GENERATION)
        load_processor(config.model.path)[0].save_pretrained(partial)  # as it came, without this run's settings
        shutil.copytree(partial, final, copy_function=os.replace, dirs_exist_ok=True)
        shutil.rmtree(partial)
        logger.info("The final model is in %s.", final)
    ranks.barrier()
