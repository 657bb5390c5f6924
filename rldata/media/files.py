"""Opens the file behind a medium, and tells when it has changed."""

from __future__ import annotations

import io
import os
import stat
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import BinaryIO

import fsspec
import requests

from rldata.errors import RowError
from rldata.media.refs import FileSource, HttpFile, MediaRef


def name_of(source: object, kind: str) -> str:
    """How an error calls a medium: "the image /data/a.png"."""
    if isinstance(source, HttpFile):
        return f"the {kind} {source.url.partition('?')[0]}"  # a query may hold a signature
    return f"the {kind} {source}" if isinstance(source, str) else f"the embedded {kind}"


def damaged(name: str, kind: str, why: object) -> RowError:
    return RowError(f"{name} is damaged ({why})", "Replace it", f"damaged {kind}")


@contextmanager
def blaming(name: str, kind: str) -> Iterator[None]:
    """Decoders raise nearly every type of exception on bad bytes, so all of them become a RowError."""
    try:
        yield
    except RowError:
        raise
    except Exception as error:
        raise damaged(name, kind, _reason(error)) from error


def open_file(source: FileSource, name: str) -> BinaryIO:
    """A seekable file, which the caller closes. Only http(s) is read ahead of need."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, HttpFile):
        return _fetch(source, name)
    try:
        if not os.path.isabs(source):
            filesystem, path = fsspec.core.url_to_fs(source)
            remote: BinaryIO = filesystem.open(path, "rb")
            return remote
        if not stat.S_ISREG(os.stat(source).st_mode):  # opening a pipe would wait for ever
            raise OSError("not a regular file")
        return open(source, "rb")
    except FileNotFoundError as error:
        raise RowError(f"{name} does not exist", "Correct the path or data.image_dir", "missing file") from error
    except Exception as error:  # each fsspec backend has its own types
        cause = f"{name} cannot be opened ({_reason(error)})"
        raise RowError(cause, "Check the path and your access to it", "unreadable file") from error


def files_of(ref: MediaRef) -> list[str]:
    """The paths and fsspec URLs that `ref` reads."""
    if isinstance(ref.source, tuple):
        return [path for frame in ref.source for path in files_of(frame)]
    return [ref.source] if isinstance(ref.source, str) else []


def stamp(path: str) -> list[int | str] | None:
    """A JSON value that changes with the file; None if it is missing or out of reach."""
    try:
        if os.path.isabs(path):
            status = os.stat(path)
            return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]  # a copy may restore the first two
        filesystem, inner = fsspec.core.url_to_fs(path)
        return [filesystem.size(inner), str(filesystem.ukey(inner))]  # backends name their times and ETags differently
    except Exception:  # noqa: BLE001 - each backend has its own types, and opening the file reports them
        return None


def _reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _fetch(source: HttpFile, name: str) -> BinaryIO:
    # requests times each read, not the whole, so a server that trickles could hold it for ever: wait on a thread.
    result: futures.Future[BinaryIO] = futures.Future()

    def run() -> None:
        try:
            result.set_result(_download(source, name))
        except Exception as error:  # noqa: BLE001 - result() raises it below
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(source.timeout)
    except RowError:
        raise
    except (futures.TimeoutError, requests.Timeout) as error:
        cause = f"{name} did not arrive within {source.timeout:g} s"
        raise RowError(cause, "Download it first, raise data.http_timeout", "download failed") from error
    except Exception as error:  # the text of these repeats the query
        cause = f"{name} cannot be fetched ({type(error).__name__})"
        raise RowError(cause, "Check the address", "download failed") from error


def _download(source: HttpFile, name: str) -> BinaryIO:
    deadline, body = time.monotonic() + source.timeout, io.BytesIO()
    # requests would read a redirect's body, however long.
    hooks = {"response": lambda response, **_: response.close() if response.is_redirect else None}
    with requests.get(source.url, stream=True, timeout=source.timeout, hooks=hooks) as response:
        if not response.ok:
            cause = f"{name} cannot be fetched (HTTP {response.status_code})"
            raise RowError(cause, "Check the address", "download failed")
        declared = int(response.headers.get("Content-Length", 0))
        for chunk in response.iter_content(2**16):
            body.write(chunk)
            if max(declared, body.tell()) > source.max_bytes:
                cause = f"{name} is larger than {source.max_bytes:,} bytes"
                raise RowError(cause, "Download it first, raise data.http_max_bytes", "media too large")
            if time.monotonic() > deadline:
                raise requests.Timeout
    body.seek(0)
    return body
