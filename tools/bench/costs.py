"""What a step of a GLM-5.2 must compute and read, from its config.json."""

import json
from pathlib import Path
from types import SimpleNamespace

from timing import Cost

BF16_BYTES, NVFP4_BYTES = 2, 9 / 16


class Glm:
    """Counts of parameters, with NVFP4 routed experts and a LoRA on every MLP and expert."""

    def __init__(self, config: Path, rank: int) -> None:
        self.config = c = SimpleNamespace(**json.loads(config.read_text()))
        hidden, heads = c.hidden_size, c.num_attention_heads
        self.moe_layers = c.num_hidden_layers - c.first_k_dense_replace
        self.indexers = c.indexer_types.count("full")
        self.cached_cols = c.kv_lora_rank + c.qk_rope_head_dim
        self.attention = (  # of one layer
            hidden * (c.q_lora_rank + self.cached_cols + heads * c.v_head_dim)
            + c.q_lora_rank * heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
            + c.kv_lora_rank * heads * (c.qk_nope_head_dim + c.v_head_dim)
        )
        widths = [c.intermediate_size] * c.first_k_dense_replace
        widths += [c.n_shared_experts * c.moe_intermediate_size] * self.moe_layers
        self.mlps_and_routers = 3 * hidden * sum(widths) + self.moe_layers * c.n_routed_experts * hidden
        self.mlp_adapters = sum(3 * rank * (hidden + width) for width in widths)
        self.expert = 3 * hidden * c.moe_intermediate_size
        self.expert_adapter = 3 * rank * (hidden + c.moe_intermediate_size)
        self.head = hidden * c.vocab_size

    def training(self, positions: range, scored: bool = True) -> Cost:
        """Of a sequence's tokens at these positions. It counts no recomputation, and MLA as if expanded."""
        c = self.config
        layers, picks = c.num_hidden_layers, self.moe_layers * c.num_experts_per_tok
        # A frozen weight is multiplied by twice and an adapter's three times. No gradient reaches layer 0's attention.
        weights = (2 * layers - 1) * self.attention + 2 * (self.mlps_and_routers + picks * self.expert)
        weights += 2 * scored * self.head + 3 * (self.mlp_adapters + picks * self.expert_adapter)
        per_key = c.num_attention_heads * (c.qk_nope_head_dim + c.qk_rope_head_dim + c.v_head_dim)
        attention = (3 * layers - 2) * per_key * sum(min(p + 1, c.index_topk) for p in positions)
        ranked = sum(p + 1 + c.q_lora_rank for p in positions if p >= c.index_topk)
        indexing = self.indexers * c.index_n_heads * c.index_head_dim * ranked
        return Cost(flop=2 * (len(positions) * weights + attention + indexing))

    def experts_hit(self, sequences: int) -> float:
        """The expected number in a layer, if each sequence picks its experts evenly and independently."""
        experts, top_k = self.config.n_routed_experts, self.config.num_experts_per_tok
        return float(experts * (1 - (1 - top_k / experts) ** sequences))

    def decoding(self, experts_hit: float, cached_tokens: float) -> Cost:
        """Of one step, while sequences are too short for the indexer to rank their keys."""
        c = self.config
        layers = c.num_hidden_layers * (self.attention + cached_tokens * self.cached_cols)
        index_keys = self.indexers * c.hidden_size * c.index_head_dim
        always = BF16_BYTES * (layers + index_keys + self.mlps_and_routers + self.mlp_adapters + self.head)
        expert = NVFP4_BYTES * self.expert + BF16_BYTES * self.expert_adapter
        return Cost(bytes_moved=always + self.moe_layers * experts_hit * expert)
