"""Calling a reward that has verl's signature, for the trainer and for TRL."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, SupportsFloat, TypeVar

from rldata.errors import RLDataError
from rldata.rewards import BUILT_IN

Item = TypeVar("Item")
Result = TypeVar("Result")


def call_reward(function: Callable[..., Any], name: str, origin: object, **arguments: Any) -> dict[str, float]:
    """Its "score", and any other finite numbers that it returned. A failure names the row."""
    try:
        result = function(**arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        values = result if isinstance(result, Mapping) else {"score": result}
        numbers = {str(key): float(value) for key, value in values.items() if _is_number(value)}
        if "score" not in numbers:
            raise ValueError(f'it returned {result!r}, not a finite number or a dict with one under "score"')
    except Exception as error:  # the user's function may raise anything
        where = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == name]
        place = f" ({where[-1].filename}, line {where[-1].lineno})" if where and name not in BUILT_IN else ""
        raise RLDataError(f"{origin}: the reward {name} failed{place}: {type(error).__name__}: {error}") from error
    return numbers


def score_each(function: Callable[..., Any], score: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """All at once if `function` is async: it waits on something, such as a judge."""
    if not inspect.iscoroutinefunction(function):
        return list(map(score, items))
    with ThreadPoolExecutor(max(1, len(items))) as pool:
        return list(pool.map(score, items))


def _is_number(value: Any) -> bool:
    single = not isinstance(value, str) and math.prod(getattr(value, "shape", ())) == 1
    return single and isinstance(value, SupportsFloat) and math.isfinite(value)
