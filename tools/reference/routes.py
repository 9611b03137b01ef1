"""Recording and forcing what transformers' routers and indexers choose."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Routes = list[list[list[int]]]  # [token][layer][pick], with zeros in the dense layers


class Picks:
    """Notes the experts that each layer was given, and the keys that its indexer chose."""

    def __init__(self, model: Any) -> None:
        self.layers = model.config.get_text_config().num_hidden_layers
        self.latest: dict[int, Tensor] = {}
        self.keys: dict[int, Tensor] = {}
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                module.register_forward_hook(partial(self.note_keys, int(name.split(".")[-3])))
            if name.endswith(".experts"):
                module.register_forward_pre_hook(partial(self.note, int(name.split(".")[-3])))

    def note(self, layer: int, _: Any, arguments: tuple[Tensor, ...]) -> None:
        self.latest[layer] = arguments[1]

    def note_keys(self, layer: int, _: Any, __: Any, indices: Tensor) -> None:
        self.keys[layer] = indices[0]

    def selections(self) -> dict[int, list[str]]:
        """For each layer with an indexer, each row's keys as the bits of a hexadecimal number."""
        return {
            layer: [
                f"{sum(1 << key for key in keys if 0 <= key <= row):x}"
                for row, keys in enumerate(rows.tolist())
            ]
            for layer, rows in self.keys.items()
        }

    def routes(self) -> Routes:
        return stack_layers(self.latest, self.layers)


def stack_layers(picks: dict[int, Tensor], layers: int) -> Routes:
    zeros = torch.zeros_like(next(iter(picks.values())))
    return list(torch.stack([picks.get(layer, zeros) for layer in range(layers)], 1).tolist())


class SameChoices(TorchFunctionMode):
    """Used again, it repeats the routers' choices of the first time, and on request the indexers'.

    It then notes the rows where a router's last pick first led the next by under 3 times the rms change in a score.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Tensor] = []
        self.scores: list[Tensor] = []
        self.near_ties: set[int] = set()
        self.made, self.with_keys = 0, False

    def again(self, with_keys: bool) -> "SameChoices":
        self.made, self.with_keys = 0, with_keys
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        is_router, scores = args[0].dim() == 2, args[0].detach().float()
        if self.made == len(self.choices):
            self.choices.append(result.indices)
            self.scores.append(scores)
        elif is_router and (k := result.indices.shape[1]) < scores.shape[1]:
            first = self.scores[self.made]
            ranked = first.sort(descending=True).values
            change = (scores - first).nan_to_num(0).square().mean().sqrt()
            self.near_ties |= set((ranked[:, k - 1] - ranked[:, k] < 3 * change).nonzero()[:, 0].tolist())
        indices = self.choices[self.made] if is_router or self.with_keys else result.indices
        self.made += 1
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


class Replay:
    """Hooks a sigmoid router in each layer: records its own picks, and puts given ones in their place."""

    def __init__(self, model: Any) -> None:
        self.config = model.config
        self.routes: list[list[list[int]] | bool] = []  # [token][layer][pick]; False leaves a token alone
        self.own: dict[int, Tensor] = {}
        for layer, block in enumerate(model.model.layers):
            if hasattr(block.mlp, "gate"):
                block.mlp.gate.register_forward_hook(partial(self.route, layer))

    def route(self, layer: int, router: Any, _: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _, picks = output
        merits = (logits.sigmoid() + router.e_score_correction_bias).gather(1, picks)
        self.own[layer] = picks.gather(1, merits.argsort(descending=True))
        for token, route in enumerate(self.routes):
            if isinstance(route, list):
                picks = picks.index_put((torch.tensor(token),), torch.tensor(route[layer]))
        scores = logits.sigmoid().gather(1, picks)
        return logits, router.routed_scaling_factor * scores / scores.sum(-1, keepdim=True), picks

    def own_routes(self) -> Routes:
        """Those of the latest forward pass, best first, with zeros in the dense layers."""
        return stack_layers(self.own, self.config.num_hidden_layers)

    def draw(self, batch: list[dict[str, Any]]) -> None:
        """Random routes for most tokens. The last two sequences' routes part before their tokens do."""
        shape = self.config.num_hidden_layers, self.config.n_routed_experts
        for item in batch[1:]:
            drawn = torch.rand(len(item["tokens"]), *shape).argsort()[..., : self.config.num_experts_per_tok]
            item["routes"] = [i % 7 != 3 and route for i, route in enumerate(drawn.tolist())]
        batch[-1]["routes"][:25] = batch[-2]["routes"][:25]
        del batch[-3]["routes"]
