"""Run one worker of the dataset map, which holds a replica or an FSDP shard of the model.

The parent sends a `WorkerConfig`, and then any number of closures and batches. Each message gets one reply: a list of
results, which is empty unless the message was a batch, or a `WorkerFailure`.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from handlers.dataset_map.batching import MapBatch, ModelInputs, split_output


@dataclass(frozen=True)
class WorkerConfig:
    model_file: Path  # as `save_model` wrote it
    device: torch.device
    threads: int
    rank: int
    world_size: int
    fsdp: bool
    cpu_offload: bool


@dataclass(frozen=True)
class WorkerFailure:
    """An exception in a worker, in a form that can be sent to the parent."""

    error: BaseException | None  # None if it does not survive pickling
    traceback: str
    in_model: bool  # if so, the other ranks of an FSDP model may be left waiting

    @classmethod
    def capture(cls, error: Exception, stage: str, in_model: bool) -> WorkerFailure:
        """Describe the exception that is being handled. `stage` heads its traceback."""
        text = f"{stage}\n{traceback.format_exc()}"
        try:
            copied_error = pickle.loads(cloudpickle.dumps(error))
        except Exception:
            copied_error = None
        return cls(copied_error, text, in_model)


def run_worker(connection: Connection) -> None:
    """Load the model, and reply to messages until this process is killed."""
    config: WorkerConfig = connection.recv()
    try:
        worker = _Worker(_load_on_device(config), config.device)
    except Exception as error:
        failure = WorkerFailure.capture(error, "While loading the model:", in_model=True)
        connection.send_bytes(cloudpickle.dumps(failure))
        return
    connection.send([])
    while True:
        connection.send_bytes(worker.reply_to(connection.recv_bytes()))


class _Worker:
    """Runs the model on each batch, and the latest closure on each record's output."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._closure: Callable[[Any], Any] | None = None
        self._stage = ""  # what it is doing, for the report of a failure
        self._in_model = False

    def reply_to(self, payload: bytes) -> bytes:
        """Return the pickled reply to a pickled closure or batch."""
        self._stage = "While reading the closure:"
        self._in_model = False
        try:
            message = pickle.loads(payload)
            if isinstance(message, MapBatch):
                return bytes(cloudpickle.dumps(self._run_batch(message)))
            self._closure = message
            return pickle.dumps([])
        except Exception as error:
            return bytes(cloudpickle.dumps(WorkerFailure.capture(error, self._stage, self._in_model)))

    def _run_batch(self, batch: MapBatch) -> list[Any]:
        self._stage = f"In the model, on records {batch.indices}:"
        self._in_model = True
        inputs = {name: tensor.to(self._device) for name, tensor in batch.inputs.items()}
        outputs = split_output(self._forward(inputs), inputs, batch.label_shift)
        self._in_model = False

        results = []
        for index, output in zip(batch.indices, outputs, strict=False):  # a spare FSDP rank's batch has no indices
            self._stage = f"In the closure, on record {index}:"
            result = self._closure(output) if self._closure else output
            results.append(tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), result))
        return results

    def _forward(self, inputs: ModelInputs) -> Any:
        options = {"output_hidden_states": True, "return_dict": True}
        if "use_cache" in inspect.signature(self._model.forward).parameters:
            options["use_cache"] = False
        return self._model(**inputs, **options)


def save_model(model: Any, file: Path) -> None:
    """Save the model, code included, to a file that all the workers map into memory. This runs in the parent."""
    tensors = (*model.parameters(), *model.buffers())
    model_copy = copy.deepcopy(model, memo={id(tensor): tensor for tensor in tensors})  # it shares the weights
    # transformers 5 leaves hooks on a model that has run. They work only in this process, and it adds them again.
    for module in model_copy.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "output_capturing_hook":
                del module._forward_hooks[key]
    torch.save(model_copy, file, pickle_module=cloudpickle)


def _load_saved_model(file: Path) -> Any:
    """Map a file from `save_model` into memory. It holds code, so it must be one that our parent wrote."""
    model = torch.load(file, map_location="cpu", mmap=True, weights_only=False)
    # transformers reports hidden states only for the classes whose constructor has run in this process.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            model_class = type(module)
            with contextlib.suppress(Exception), torch.device("meta"):  # a user's class may want more arguments
                model_class(copy.deepcopy(module.config))
    return model.eval()


def _load_on_device(config: WorkerConfig) -> Any:
    """Set up torch for this worker, and return its replica or its shard of the model."""
    torch.set_num_threads(config.threads)
    torch.set_grad_enabled(False)
    if config.device.type == "cuda":
        torch.cuda.set_device(config.device)
    model = _load_saved_model(config.model_file)
    return _shard_with_fsdp(model, config) if config.fsdp else model.to(config.device)


def _shard_with_fsdp(model: Any, config: WorkerConfig) -> Any:
    """Join the other workers, and keep only this rank's share of each layer's weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    on_gpu = config.device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(str(config.model_file.with_name("store")), -1),
        rank=config.rank,
        world_size=config.world_size,
        device_id=config.device if on_gpu else None,
    )
    options: dict[str, Any] = {
        "mesh": init_device_mesh(config.device.type, (config.world_size,)),
        "offload_policy": CPUOffloadPolicy(pin_memory=on_gpu) if config.cpu_offload else OffloadPolicy(),
    }
    for layer in _find_layers(model):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def _find_layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the members of the outermost module lists.

    Every input passes through all of those, so the ranks gather them in step. That is not true of an inner list, such
    as a layer's experts.
    """
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _find_layers(child)]
