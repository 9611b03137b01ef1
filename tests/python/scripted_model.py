"""Models that follow a script: each token depends only on the one or two before it."""

import json
import subprocess

import numpy as np
from conftest import ROOT
from safetensors.numpy import save_file

WIDTH, VOCABULARY = 32, 288
HARMONY = [f"<|{name}|>" for name in ("return", "start", "channel", "constrain", "message", "end", "call")]


def write_tokenizer(qhost, folder, pieces, markers=None, template=None):
    """The byte-level one, and a token for each piece, which no text is encoded to. Returns the pieces' ids."""
    subprocess.run([qhost, "-e", f"require('qhost.tokenizer').write_byte_level '{folder}'"], check=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    if markers:
        first = tokenizer["added_tokens"][0]
        tokenizer["added_tokens"] = [first | {"id": 256 + i, "content": m} for i, m in enumerate(markers)]
        config |= {"eos_token": markers[0], "chat_template": template}
    config["chat_template"] += "{% if add_generation_prompt and messages[-1].role == 'tool' %}!{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({token["content"]: token["id"] for token in tokenizer["added_tokens"]})
    names = {piece: piece.replace(" ", "Ġ").replace("\n", "Ċ") for piece in pieces}
    ids = {piece: vocabulary.setdefault(name, len(vocabulary)) for piece, name in names.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return ids


def write_weights(folder, embedding, head, model_type="llama", attention=None):
    """One layer, which adds nothing but through the tensors of `attention`."""
    width = embedding.shape[1]
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(width)
    for name in [f"self_attn.{part}" for part in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        writes = name in ("self_attn.o", "mlp.down")
        tensors[f"model.layers.0.{name}_proj.weight"] = np.eye(width) * (not writes)
    tensors |= {f"model.layers.0.self_attn.{name}": tensor for name, tensor in (attention or {}).items()}
    save_file({name: t.astype(np.float32) for name, t in tensors.items()}, folder / "model.safetensors")
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
    }
    config = {"model_type": model_type, "num_attention_heads": 1, "max_position_embeddings": 65536, **shape}
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": 256, "rope_theta": 10000}))
    return folder


def write_scripted_model(qhost, folder, script):
    """`script` maps a piece of text to those that may follow it. The first turn follows "<|assistant|>", and a
    turn after a tool's result follows "!"."""
    ids = write_tokenizer(qhost, folder, [*script, "<|end|>"])
    embedding, head = np.zeros((2, VOCABULARY, WIDTH))
    embedding[:, -1] = 1
    for row, (piece, followers) in enumerate(script.items()):
        embedding[ids[piece]] = np.eye(WIDTH)[row]
        head[[ids[follower] for follower in followers], row] = 5
        head[ids[piece], WIDTH // 2 + row] = 5  # by which an adapter can learn to prefer it
    return write_weights(folder, embedding, head)


def write_harmony_model(qhost, folder, turn, after_tool=()):
    """It recites `turn`, or `after_tool` after a result. Markers recur in a turn, so its attention brings it the
    piece before the last: each key is rotated one position ahead."""
    scripts = [["n", "t", *turn], ["t", "!", *after_tool]]  # how the cues end
    template = (ROOT / "tests/fixtures/templates/harmony.jinja").read_text()
    ids = write_tokenizer(qhost, folder, dict.fromkeys(scripts[0] + scripts[1]), HARMONY, template)
    rows, one_hot = {piece: row for row, piece in enumerate(ids)}, np.eye(2 * WIDTH)
    embedding, head = np.zeros((2, VOCABULARY, 2 * WIDTH))
    embedding[:, WIDTH - 1] = 1
    embedding[list(ids.values())] = one_hot[: len(ids)]
    for script in scripts:
        for before, piece, follower in zip(script, script[1:], script[2:], strict=False):
            head[ids[follower], [rows[piece], WIDTH + rows[before]]] = 4
    angles = 10000 ** -(np.arange(WIDTH) / WIDTH)
    attention = {
        "q_proj.weight": 0 * one_hot,
        "k_proj.weight": 0 * one_hot,
        "q_proj.bias": 20 * np.repeat([1, 0], WIDTH),
        "k_proj.bias": 20 * np.concatenate([np.cos(angles), np.sin(angles)]),
        "v_proj.bias": np.zeros(2 * WIDTH),
        "o_proj.weight": np.eye(2 * WIDTH, k=-WIDTH) / 8,
    }
    return write_weights(folder, embedding, head, "qwen2", attention)
