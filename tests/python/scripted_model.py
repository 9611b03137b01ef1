"""A model that follows a script: each token depends only on the one before it."""

import json
import subprocess

import numpy as np
from safetensors.numpy import save_file

WIDTH, VOCABULARY = 32, 288
SPECIALS = {"<|end|>": 256, "<|assistant|>": 259, "!": ord("!")}


def write_scripted_model(qhost, folder, script):
    """`script` maps a piece of text to those that may follow it. The first turn follows "<|assistant|>", and a
    turn after a tool's result follows "!". Each piece is one token, which no text is encoded to."""
    subprocess.run([qhost, "-e", f"require('qhost.tokenizer').write_byte_level '{folder}'"], check=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] += "{% if add_generation_prompt and messages[-1].role == 'tool' %}!{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    tokenizer, ids = json.loads((folder / "tokenizer.json").read_text()), dict(SPECIALS)
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({token["content"]: token["id"] for token in tokenizer["added_tokens"]})
    for piece in script:
        if piece not in ids:
            ids[piece] = vocabulary[piece.replace(" ", "Ġ").replace("\n", "Ċ")] = len(vocabulary)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    embedding, head = np.zeros((2, VOCABULARY, WIDTH), np.float32)
    embedding[:, -1] = 1
    for row, (piece, followers) in enumerate(script.items()):
        embedding[ids[piece]] = np.eye(WIDTH)[row]
        head[[ids[follower] for follower in followers], row] = 5
        head[ids[piece], WIDTH // 2 + row] = 5  # by which an adapter can learn to prefer it
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(WIDTH, np.float32)
    for name in (
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ):
        writes = name in ("self_attn.o", "mlp.down")
        tensors[f"model.layers.0.{name}_proj.weight"] = np.eye(WIDTH, dtype=np.float32) * (not writes)
    save_file(tensors, folder / "model.safetensors")
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
    }
    config = {"model_type": "llama", "num_attention_heads": 1, "max_position_embeddings": 65536, **shape}
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": 256}))
    return folder
