"""Keep transformers quiet while a model or a tokenizer loads, and turn any failure into an error of one line."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers

from circuits import memory
from circuits.errors import CircuitsError
from circuits.probe.model.pytorch.temporary_hooks import overridden
from circuits.store import hub

_LOADING_LOCK = threading.RLock()  # Loading changes global state: transformers' logging, and torch's random state.


@contextmanager
def reporting_load_errors(name: str) -> Iterator[None]:
    """Raise any exception inside the `with` block as a `CircuitsError`: "cannot load `name`", and the cause.

    Every type is caught, because files can be broken in more ways than the libraries have exception types. A
    `CircuitsError` passes unchanged, and a failed allocation becomes "memory ran out while `name` was loaded". The
    block runs in one thread at a time, and without transformers' warnings and progress bars.
    """
    logging = transformers.logging
    with _LOADING_LOCK, ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        previous_tqdm_hook = logging.set_tqdm_hook(_disabled_progress_bar)
        stack.callback(logging.set_tqdm_hook, previous_tqdm_hook)
        # For a repository with only .bin weights, transformers would ask the hub to open a pull request.
        stack.enter_context(overridden(os.environ, "DISABLE_SAFETENSORS_CONVERSION", "1"))
        try:
            with memory.reporting_out_of_memory(f"{name} was loaded"):
                yield
        except CircuitsError:
            raise
        except Exception as error:
            raise CircuitsError(f"cannot load {name}: {hub.explain_error(error)}") from error


def _disabled_progress_bar(make_bar: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return make_bar(*args, **{**kwargs, "disable": True})
