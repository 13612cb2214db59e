"""DJL's entry point. DJL executes this file several times, so all state lives in the package."""

from importlib.util import find_spec
from pathlib import Path

# DJL searches the model directory before the installed packages, so a handlers.py there would be imported instead.
if _spec := find_spec("handlers"):
    _folders = list(_spec.submodule_search_locations or ())
    if not any(Path(folder, "hosts", "djl").is_dir() for folder in _folders):
        _culprit = _folders[0] if _folders else _spec.origin
        raise ImportError(f"{_culprit} hides the package 'handlers' of djl-llm-handlers. Rename it, and its imports")

from handlers.hosts.djl import handle, register_adapter, unregister_adapter, update_adapter

__all__ = ["handle", "register_adapter", "unregister_adapter", "update_adapter"]
