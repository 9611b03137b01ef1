#!/usr/bin/env bash
# Writes tests/cases again, or the named ones. The shapes are small and awkward, and cover what the families'
# defaults don't: adapters and NVFP4 on attention, biases, grouped routing, and ranks that need padding.
# tests/fixtures/peft holds log-probs for some of them, so follow this with check_peft.py --keep.
set -euo pipefail
cd "$(dirname "$0")/../.."
only=("$@")

# make NAME FAMILY RANK FLAGS FIELD=JSON...
make() {
  local name=$1 family=$2 rank=$3 flags settings=()
  [[ ${#only[@]} == 0 || " ${only[*]} " == *" $name "* ]] || return 0
  read -ra flags <<<"$4"
  shift 4
  for field in vocab_size=67 hidden_size=48 intermediate_size=80 "$@"; do
    settings+=(--set "$field")
  done
  rm -rf "tests/cases/$name"
  "${PYTHON:-python3}" tools/reference/make_case.py "$family" "tests/cases/$name" --rank "$rank" "${flags[@]}" "${settings[@]}"
}

mla=(num_attention_heads=3 num_key_value_heads=3 q_lora_rank=32 kv_lora_rank=48 qk_nope_head_dim=24
  qk_rope_head_dim=8 v_head_dim=16 moe_intermediate_size=16)
glm=("${mla[@]}" index_head_dim=16)
make glm_moe_dsa glm_moe_dsa 2 "" "${glm[@]}" num_hidden_layers=4 n_routed_experts=6 num_experts_per_tok=2 \
  n_group=3 topk_group=2 'indexer_types=["full","shared","full","shared"]'
# No top-k choice is left for rounding to flip, so its bf16 bound is tight.
make glm_everything glm_moe_dsa 3 --everything "${glm[@]}" num_hidden_layers=2 n_routed_experts=3 \
  num_experts_per_tok=3 index_topk=2048 attention_bias=true 'indexer_types=["full","shared"]'
make llama llama 5 "" num_hidden_layers=2 num_attention_heads=6 num_key_value_heads=2 head_dim=8 \
  attention_bias=true mlp_bias=true
make qwen3 qwen3 4 --everything num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 head_dim=24
make deepseek_v3 deepseek_v3 2 "" "${mla[@]}" num_hidden_layers=2 n_routed_experts=8 num_experts_per_tok=2 \
  'rope_parameters={"rope_type":"yarn","rope_theta":100.0,"factor":8.0,"mscale":1.0,"mscale_all_dim":0.7,"original_max_position_embeddings":512}'
make qwen3_moe qwen3_moe 2 "--layout compressed-tensors" num_attention_heads=4 num_key_value_heads=4 head_dim=16 \
  num_experts=4 num_experts_per_tok=2 moe_intermediate_size=32 norm_topk_prob=false intermediate_size=64 vocab_size=125 'mlp_only_layers=[1]'
# Its values hold only for its routes, so it lives apart from the others.
make ../replay_case glm_moe_dsa 2 --replay "${glm[@]}" num_hidden_layers=3 hidden_size=32 intermediate_size=32 \
  num_attention_heads=2 num_key_value_heads=2 n_routed_experts=4 num_experts_per_tok=2 index_topk=2048 \
  moe_intermediate_size=32 'indexer_types=["full","shared","shared"]'
# Wide enough to split four ways.
make glm_sharded glm_moe_dsa 2 --everything "${glm[@]}" num_hidden_layers=2 num_attention_heads=4 \
  num_key_value_heads=4 vocab_size=125 intermediate_size=64 moe_intermediate_size=64 n_routed_experts=4 \
  num_experts_per_tok=2 attention_bias=true 'indexer_types=["full","shared"]'
# And eight ways, as GLM-5.2 is on a node.
make glm_node glm_moe_dsa 2 "" "${glm[@]}" num_hidden_layers=2 num_attention_heads=8 num_key_value_heads=8 \
  vocab_size=125 intermediate_size=128 moe_intermediate_size=128 n_routed_experts=8 num_experts_per_tok=2 \
  'indexer_types=["full","shared"]'
# W4A4. A value that lies on a rounding boundary would make the case depend on the last bit of a sum, so
# make_case.py refuses such a seed.
make glm_w4a4 glm_moe_dsa 2 "--everything --w4a4 checkpoint" "${glm[@]}" num_hidden_layers=2 num_attention_heads=2 \
  num_key_value_heads=2 intermediate_size=32 moe_intermediate_size=32 n_routed_experts=4 num_experts_per_tok=2 \
  'indexer_types=["full","shared"]'
make qwen3_moe_w4a4 qwen3_moe 2 "--w4a4 dynamic" num_hidden_layers=2 num_attention_heads=2 num_key_value_heads=2 head_dim=16 \
  num_experts=4 num_experts_per_tok=2 moe_intermediate_size=32

# The families and formats of other published checkpoints. The first three have fewer key heads than four ranks.
make qwen2 qwen2 2 "--layout compressed-tensors --store fp8-row _proj.weight" num_hidden_layers=2 hidden_size=64 \
  num_attention_heads=4 num_key_value_heads=1 intermediate_size=64 vocab_size=125 tie_word_embeddings=true
make granitemoe granitemoe 2 "" num_hidden_layers=2 hidden_size=64 num_attention_heads=4 num_key_value_heads=2 \
  intermediate_size=32 num_local_experts=4 num_experts_per_tok=2 vocab_size=125 attention_bias=true
make glm4_moe glm4_moe 2 "--layout modelopt-file" num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 head_dim=16 \
  intermediate_size=64 moe_intermediate_size=64 n_routed_experts=4 num_experts_per_tok=2 vocab_size=125
small_mla=("${mla[@]}" num_hidden_layers=2 n_routed_experts=4 num_experts_per_tok=2)
halved=(num_attention_heads=2 num_key_value_heads=2 intermediate_size=64 moe_intermediate_size=32 index_head_dim=16)
make glm4_moe_lite glm4_moe_lite 2 "" "${small_mla[@]}" "${halved[@]::4}"
make deepseek_v32 deepseek_v32 2 "--layout fp8 --store fp8-block (?<!weights)(_proj|_mqa|wq_b|wk).weight" \
  "${small_mla[@]}" "${halved[@]}" n_group=2 topk_group=1
make glm_mixed glm_moe_dsa 2 "--store nvfp4 \.experts\.|lm_head --store fp8 mlp\.[a-z]+_proj" "${small_mla[@]}" "${halved[@]}" \
  'indexer_types=["full","shared"]' 'moe_router_dtype="float32"'
make llava qwen2 2 --wrapped num_hidden_layers=2 num_attention_heads=2 num_key_value_heads=2 intermediate_size=32
# Hybrids. The mixture is as NVIDIA publishes it: in its wrapper, with FP8 attention beside NVFP4 MLPs and head.
hybrid=(num_hidden_layers=3 'layer_types=["linear_attention","full_attention","linear_attention"]' num_attention_heads=4
  num_key_value_heads=2 head_dim=32 linear_num_value_heads=8 vocab_size=125 intermediate_size=64)
make qwen3_5 qwen3_5_text 2 "" "${hybrid[@]}" linear_num_key_heads=2 linear_key_head_dim=24 linear_value_head_dim=8
make qwen3_5_moe qwen3_5_moe_text 2 "--wrapped --store nvfp4 expert.*_proj|lm_head --store fp8 _attn.*(proj|qkv|z).weight" \
  "${hybrid[@]}" linear_num_key_heads=4 linear_key_head_dim=8 linear_value_head_dim=16 num_experts=4 \
  num_experts_per_tok=2 moe_intermediate_size=32 shared_expert_intermediate_size=64
# gpt-oss, as published and in bf16. The first's window ends where a sequence does, and two ranks cut its MXFP4
# blocks in half. The second's window starts to move just after a shared prompt, and its experts are square.
gpt_oss=(num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 head_dim=16 num_local_experts=4
  num_experts_per_tok=2 vocab_size=125)
make gpt_oss gpt_oss 2 "--layout mxfp4" "${gpt_oss[@]}" hidden_size=64 intermediate_size=96 sliding_window=18
make gpt_oss_bf16 gpt_oss 2 "" "${gpt_oss[@]}" hidden_size=32 intermediate_size=32 sliding_window=41
