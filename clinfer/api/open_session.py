"""All that a session holds and does. Its public class keeps only this, so that subclasses own every name."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from weakref import WeakSet

from clinfer.api.values import OrtValue, Storage
from clinfer.engine.feeds import check_feeds
from clinfer.engine.model import Model
from clinfer.errors import ClinferError
from clinfer.ir.tensor import Array
from clinfer.runtime.process import is_forked, require_unforked

Callback = Callable[[list[Array], Any, str], object]
_worker = threading.local()


def _require_wanted(run_options: object) -> None:
    if getattr(run_options, "terminate", False):
        # Programs look for these words.
        raise ClinferError("Exiting due to terminate flag being set to true.")


class OpenSession:
    value_type = OrtValue

    def __init__(self, model: Model) -> None:
        self.model = model
        self._keys = {port.name: port.keys for port in model.outputs if port.keys}
        self._lock, self._is_closing = threading.Lock(), False
        self._values: WeakSet[Storage] = WeakSet()
        self._workers: ThreadPoolExecutor | None = None

    def wanted(self, names: Sequence[str] | None) -> list[str]:
        return self.model.wanted(names)

    def _unwrapped(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return {
            n: x._ortvalue.feed(self.model, f"input {n!r}") if isinstance(x, OrtValue) else x
            for n, x in feeds.items()
        }

    def checked(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """For a run that is to start later."""
        self.wanted(names)
        return check_feeds(self.model.inputs, self.model.optional, self._unwrapped(feeds))

    def perform(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: object,
        on_device: Collection[str] = (),
    ) -> list[Any]:
        """Every run passes through here."""
        check = None
        if options is not None:
            (check := partial(_require_wanted, options))()
        return self.model.run(names, self._unwrapped(feeds), on_device=on_device, check=check)

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], options: object) -> list[Any]:
        """A ZipMap's output is a dictionary for each row."""
        outputs = self.perform(names, feeds, options)
        for index, name in enumerate(self.wanted(names) if self._keys else ()):
            if keys := self._keys.get(name):
                outputs[index] = [dict(zip(keys, row)) for row in outputs[index].tolist()]
        return outputs

    def run_to_values(
        self, names: list[str], feeds: Mapping[str, Any], options: object, on_device: Collection[str]
    ) -> list[OrtValue]:
        values = []
        for name, result in zip(names, self.perform(names, feeds, options, on_device)):
            if result is None or isinstance(result, list):
                raise ClinferError(f"output {name!r} is no tensor: use run for it")
            values.append(self.value_type(result, self.model.engine.device if name in on_device else None))
        with self._lock:
            self._values.update(value._ortvalue for name, value in zip(names, values) if name in on_device)
        return values

    def run_async(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        options: object,
    ) -> None:
        require_unforked()
        names, feeds = list(names or ()), self.checked(names, feeds)

        def work() -> None:
            _worker.is_running = True
            try:
                outputs, message = self.run(names, feeds, options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, message)
            except Exception:
                logging.getLogger("clinfer").exception("the callback of run_async failed")

        with self._lock:
            if self._is_closing:
                raise ClinferError("the session is closed")
            self._workers = self._workers or ThreadPoolExecutor(self.model.engine.most_streams, "clinfer-run")
            self._workers.submit(work)

    def close(self) -> None:
        if is_forked():
            return
        with self._lock:
            self._is_closing = True
        if self._workers:  # a callback that closes its session cannot wait for itself
            self._workers.shutdown(wait=not getattr(_worker, "is_running", False))
        self.model.stop()
        with self._lock:
            for storage in list(self._values):
                storage.content = None
        self.model.close()
