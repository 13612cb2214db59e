"""A worker of the dataset map: it holds a replica or an FSDP shard, and answers one batch at a time."""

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

from handlers.dataset_map.batching import RecordBatch, split_output


@dataclass(frozen=True)
class Setup:
    model_file: Path
    device: torch.device
    threads: int
    rank: int
    size: int
    fsdp: bool
    cpu_offload: bool


@dataclass(frozen=True)
class Failure:
    error: BaseException | None  # None if it cannot be sent
    traceback: str
    in_the_model: bool  # then the other ranks of an FSDP model may be left waiting

    @classmethod
    def of(cls, error: Exception, in_the_model: bool, where: str) -> Failure:
        text = f"{where}\n{traceback.format_exc()}"
        try:
            return cls(pickle.loads(cloudpickle.dumps(error)), text, in_the_model)
        except Exception:
            return cls(None, text, in_the_model)


def work(connection: Connection) -> None:
    """A message is a `RecordBatch`, or the closure for the batches that follow. Each gets one reply."""
    setup: Setup = connection.recv()
    try:
        model = _load(setup)
    except Exception as error:
        connection.send_bytes(cloudpickle.dumps(Failure.of(error, True, "While loading the model:")))
        return
    connection.send(None)
    closure: Callable[[Any], Any] | None = None
    while True:
        payload, where, in_the_model = connection.recv_bytes(), "While reading the closure:", False
        try:
            message, results = pickle.loads(payload), []
            if isinstance(message, RecordBatch):
                where, in_the_model = f"In the model, on records {message.numbers}:", True
                inputs = {name: tensor.to(setup.device) for name, tensor in message.inputs.items()}
                outputs, in_the_model = split_output(_forward(model, inputs), inputs, message.label_shift), False
                for number, output in zip(message.numbers, outputs, strict=False):  # a filler has no numbers
                    where = f"In the closure, on record {number}:"
                    results.append(_on_the_cpu(closure(output) if closure else output))
            else:
                closure = message
            reply = cloudpickle.dumps(results)
        except Exception as error:
            reply = cloudpickle.dumps(Failure.of(error, in_the_model, where))
        connection.send_bytes(reply)


def _load(setup: Setup) -> Any:
    torch.set_num_threads(setup.threads)
    torch.set_grad_enabled(False)
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device)
    model = map_model(setup.model_file)
    return _sharded(model, setup) if setup.fsdp else model.to(setup.device)


def _sharded(model: Any, setup: Setup) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    on_a_gpu, store = setup.device.type == "cuda", dist.FileStore(str(setup.model_file.with_name("store")), -1)
    dist.init_process_group(
        "nccl" if on_a_gpu else "gloo",
        store=store,
        rank=setup.rank,
        world_size=setup.size,
        device_id=setup.device if on_a_gpu else None,
    )
    options: dict[str, Any] = {
        "mesh": init_device_mesh(setup.device.type, (setup.size,)),
        "offload_policy": CPUOffloadPolicy(pin_memory=on_a_gpu) if setup.cpu_offload else OffloadPolicy(),
    }
    for layer in _layers(model):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def _layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the outermost lists. Every input passes through them all, unlike the experts inside them."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _layers(child)]


def _forward(model: Any, inputs: dict[str, torch.Tensor]) -> Any:
    uncached = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return model(**inputs, **uncached, output_hidden_states=True, return_dict=True)


def _on_the_cpu(result: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), result)


def save_model(model: Any, file: Path) -> None:
    structure = copy.deepcopy(model, memo={id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    # transformers 5 leaves hooks on a model that has run. They work only in this process, and it adds them again.
    for module in structure.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "output_capturing_hook":
                del module._forward_hooks[key]
    torch.save(structure, file, pickle_module=cloudpickle)


def map_model(file: Path) -> Any:
    """Only for a file that our parent wrote, since it holds code."""
    model = torch.load(file, map_location="cpu", mmap=True, weights_only=False)
    # transformers reports hidden states only for the classes whose constructor has run in this process.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            with contextlib.suppress(Exception), torch.device("meta"):  # a user's class may want more arguments
                type(module)(copy.deepcopy(module.config))
    return model.eval()
