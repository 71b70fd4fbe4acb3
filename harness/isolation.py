"""Undoing what an app leaves behind in Celery's process-wide state."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from celery import _state
from celery.local import PromiseProxy
from kombu import pools


@contextmanager
def unshared_tasks() -> Iterator[None]:
    """Tasks declared inside go only to the apps created inside. Celery shares them with all."""
    apps, finalizers = set(_state._apps), set(_state._on_app_finalizers)
    try:
        yield
    finally:
        new_apps = set(_state._apps) - apps
        for finalizer in _state._on_app_finalizers - finalizers:
            # Celery's own built-in tasks are declared on first import, and are for every app.
            if finalizer.__module__ in ("celery.app", "celery.app.base"):
                _state._on_app_finalizers.discard(finalizer)
                for app in new_apps:
                    if not app.finalized:
                        app._pending.append(PromiseProxy(finalizer, (app,)))


@contextmanager
def isolated_celery(directory: Path) -> Iterator[None]:
    """Make `directory` importable. Afterwards, forget its modules, new apps and their pools."""
    current, default, apps = _state._tls.current_app, _state.default_app, set(_state._apps)
    groups = [(group, set(group)) for group in (pools.producers, pools.connections)]
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        for name, module in list(sys.modules.items()):
            if str(inspect.getattr_static(module, "__file__", "")).startswith(f"{directory}/"):
                del sys.modules[name]
        for app in set(_state._apps) - apps:
            app.close()
        for group, keys in groups:
            for key in set(group) - keys:
                dict.pop(group, key).force_close_all()
        _state._tls.current_app, _state.default_app = current, default
