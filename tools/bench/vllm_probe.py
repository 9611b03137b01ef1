"""Methods that vLLM adds to its worker, for vllm_peer.py to call by name. Until then they cost nothing."""

import statistics
from types import SimpleNamespace
from typing import Any

import torch


class Probe:
    model_runner: Any

    def scale_embeddings(self, factor: float) -> None:
        """In place, so that the CUDA graphs see it."""
        parameters = self.model_runner.get_model().named_parameters()
        (table,) = (tensor for name, tensor in parameters if "embed_tokens" in name and tensor.dim() == 2)
        with torch.inference_mode():
            table.data.mul_(factor)

    def watch_routes(self, rows: int) -> None:
        """Counts in the steps of so many rows. From now on steps run without graphs, too slowly to time."""
        from vllm.model_executor.layers.fused_moe.routed_experts_capturer import bind_routed_experts_capturer

        def capture(layer: int, picks: torch.Tensor) -> None:
            if len(picks) == rows:
                self.expert_counts.append(len(set(picks.flatten().tolist())))

        self.expert_counts: list[int] = []
        bind_routed_experts_capturer(self.model_runner.get_model(), SimpleNamespace(capture=capture))
        self.model_runner.cudagraph_manager._graphs_captured = False

    def experts_hit(self) -> float:
        return statistics.fmean(self.expert_counts)
