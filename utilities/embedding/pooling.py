"""Turn a text's hidden states into its vector, by the modules that sentence-transformers saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from utilities.checkpoint.sentence_transformers import Module, pooling_modes
from utilities.errors import LoadError, one_line

# Each takes the states [tokens, hidden], and a mask [tokens, 1] that is 1 for the tokens that count.
Pool = Callable[[Tensor, Tensor], Tensor]
Step = Callable[[Tensor], Tensor]  # from one text's vector to the next


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(0) / weights.sum().clamp(min=1e-9)


def _positions(mask: Tensor) -> Tensor:
    """Return each token's position, counted from 1, or 0 if it does not count."""
    return mask * torch.arange(1, len(mask) + 1, device=mask.device)[:, None]


POOLS: dict[str, Pool] = {
    "cls": lambda states, mask: states[mask.argmax(0)][0],
    "lasttoken": lambda states, mask: states[_positions(mask).argmax(0)][0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(0),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted_mean(states, mask) * mask.sum().sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, _positions(mask)),
}
LMI_SPELLINGS = {"mean_sqrt_len": "mean_sqrt_len_tokens"}


class Pooling:
    """The pooling and the steps after it, but for a last Normalize, which a request may turn off."""

    def __init__(
        self,
        modules: Sequence[Module],
        device: torch.device,
        chosen_mode: str | None,
        default: str,
        head: Sequence[Step] = (),
    ) -> None:
        """`chosen_mode` replaces the checkpoint's mode. One that has no modules gets `default`, and then its `head`."""
        config = modules[0].config if modules else {"pooling_mode": default}
        if modules and (modules[0].kind != "Pooling" or not config):
            raise LoadError(f"{modules[0].folder} should hold a Pooling module's config.json, as it follows the model")
        modes = [LMI_SPELLINGS.get(chosen_mode, chosen_mode)] if chosen_mode else pooling_modes(config)
        if unknown := [mode for mode in modes if mode not in POOLS]:
            raise LoadError(f"The pooling mode {unknown[0]!r} is not supported. These are: {', '.join(POOLS)}")
        self._pools = [POOLS[mode] for mode in modes]
        self.reads_only_last_token = modes == ["lasttoken"]
        self.includes_prompt = bool(config.get("include_prompt", True))
        later = [module for module in modules[1:] if module.kind != "Dropout"]
        self.normalizes = bool(later) and later[-1].kind == "Normalize"
        self._steps = [*head, *(_load_step(module, device) for module in later)]
        if self.normalizes:
            self._steps.pop()

    def __call__(self, states: Tensor, unpooled: int) -> Tensor:
        """Return [dimensions], given [tokens, hidden] and how many of the first tokens to leave out."""
        states = states.float()
        mask = states.new_ones(len(states), 1)
        mask[:unpooled] = 0
        vector = torch.cat([pool(states, mask) for pool in self._pools])
        for step in self._steps:
            vector = step(vector)
        return vector


def load_activation(path: str) -> nn.Module:
    """Return the activation that a config names by its class, such as torch.nn.modules.activation.Tanh."""
    activation_class = getattr(nn, path.rpartition(".")[2], None)
    if not (path.startswith("torch.nn.") and isinstance(activation_class, type)):
        raise LoadError(f"The activation {path!r} is not supported. It should be a class of torch.nn")
    activation: nn.Module = activation_class()
    return activation


def _load_step(module: Module, device: torch.device) -> Step:
    config = module.config
    acts_on = {config.get(key) or "sentence_embedding" for key in ("module_input_name", "module_output_name")}
    if module.kind not in ("Dense", "Normalize") or acts_on != {"sentence_embedding"} or config.get("use_residual"):
        raise LoadError(f"The module in {module.folder} is not supported. After pooling, plain Dense and Normalize are")
    if module.kind == "Normalize":
        return partial(nn.functional.normalize, dim=0)
    try:
        file = module.folder / "model.safetensors"
        weights = (
            load_file(file)
            if file.is_file()
            else torch.load(file.with_name("pytorch_model.bin"), "cpu", weights_only=True)
        )
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    except Exception as error:  # torch and safetensors raise all sorts
        raise LoadError(f"The Dense module in {module.folder} cannot be loaded: {one_line(error)}") from error
    return nn.Sequential(linear, load_activation(config.get("activation_function", "torch.nn.Tanh"))).to(device)
