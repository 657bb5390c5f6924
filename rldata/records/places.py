"""Where a data file lies: how to tell that it changed, and how to get it onto this machine."""

from __future__ import annotations

import os
import stat
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fsspec.core import url_to_fs

from rldata.errors import ConfigError, RLDataError

_CLOCK_TICK = 0.011  # file times move in steps of up to 10 ms
_VERSION_KEYS = {"etag", "mtime", "lastmodified", "last_modified", "last-modified", "created", "generation", "blob_id"}


@contextmanager
def reaching(name: str) -> Iterator[None]:
    """Each fsspec back end and hub client has error classes of its own; all mean that the place cannot be read."""
    try:
        yield
    except RLDataError:
        raise
    except Exception as error:
        raise ConfigError(f"Cannot read {name}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class LocalFile:
    name: str
    location: str  # absolute

    @property
    def folder(self) -> str:
        return os.path.dirname(self.location)

    def stamp(self) -> str:
        with reaching(self.name):
            status = os.stat(self.location)
        if not stat.S_ISREG(status.st_mode):  # a pipe would be used up by the digest
            raise ConfigError(f"{self.name} is not a regular file. Save the data to one.")
        if 0 <= time.time() - status.st_ctime < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK)  # else a change made right after this could get the same times
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"

    @contextmanager
    def fetched(self, scratch: Path) -> Iterator[str]:
        yield self.location


@dataclass(frozen=True)
class RemoteFile:
    location: str  # an fsspec URL

    @property
    def name(self) -> str:
        return self.location.partition("?")[0]  # a query may hold a signature

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    def stamp(self) -> str:
        with reaching(self.name):
            system, path = url_to_fs(self.location)
            system.invalidate_cache()
            info = system.info(path)
        marks = sorted(f"{key}={value}" for key, value in info.items() if value and key.lower() in _VERSION_KEYS)
        return f"{info.get('size')} {marks}" if marks else uuid.uuid4().hex  # no version: fetch it every time

    @contextmanager
    def fetched(self, scratch: Path) -> Iterator[str]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            local = os.path.join(folder, "download")
            with reaching(self.name):
                system, path = url_to_fs(self.location)
                system.get_file(path, local)
            yield local


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.repo}/{self.path}"

    @property
    def location(self) -> str:
        return f"hf://datasets/{self.name}"

    @property
    def folder(self) -> str:
        return f"hf://datasets/{self.repo}@{self.commit}/{self.path}".rpartition("/")[0]

    def stamp(self) -> str:
        return self.commit

    def download(self) -> str:
        from huggingface_hub import hf_hub_download  # slow to import

        with reaching(self.name):
            return str(hf_hub_download(self.repo, self.path, repo_type="dataset", revision=self.commit))

    @contextmanager
    def fetched(self, scratch: Path) -> Iterator[str]:
        yield self.download()


Place = LocalFile | RemoteFile | HubFile
