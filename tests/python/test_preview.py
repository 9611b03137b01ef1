"""The preview of a training example, and data through a pipe."""

import json
from pathlib import Path

RECIPES = Path(__file__).parents[2] / "recipes"


def test_a_recipe_previews_a_record_and_trains_nothing(run_qhost, tmp_path):
    (tmp_path / "data.csv").write_text('Ask;Say\nno;no\n"\n";ok\n')
    result = run_qhost(RECIPES / "sft.lua", "data=data.csv", "columns=prompt=ask,completion=say", "preview=2")
    assert result.stdout.splitlines() == [
        "position       id  loss  token",
        '       1      258     0  "<|user|>"',
        '       2       10     0  "\\n"',
        '       3      259     0  "<|assistant|>"',
        '       4      111     1  "o"',
        '       5      107     1  "k"',
        '       6      256     1  "<|end|>"',
        "the loss applies to 3 of 6 tokens",
    ], result.stderr
    assert not (tmp_path / "runs").exists()


def test_questions_preview_from_a_pipe_with_no_weights(run_qhost, tmp_path):
    assert run_qhost("-e", 'require("qhost.tokenizer").write_byte_level("model")').returncode == 0
    arguments = [RECIPES / "grpo_text.lua", "model=model", "data=/dev/stdin"]
    result = run_qhost(*arguments, "preview=true", input="question,answer\n?,1\n")
    assert result.stdout.endswith("the loss applies to 0 of 3 tokens\n"), result.stderr
    assert result.stdout.startswith('the reference answer is "1"\n')
    result = run_qhost(*arguments, "preview=2", input="question,answer\n?,1\n")
    assert "there is no example 2 to preview, only 1" in result.stderr


def test_a_pair_previews_both_sides(run_qhost):
    result = run_qhost(
        RECIPES / "dpo.lua", "data=/dev/stdin", "preview=1", input="prompt,chosen,rejected\n?,yes,no"
    )
    summary = [
        line for line in result.stdout.splitlines() if line[:1].isalpha() and "token" not in line.split()
    ]
    assert summary == [
        "chosen",
        "the loss applies to 4 of 7 tokens",
        "rejected",
        "the loss applies to 3 of 6 tokens",
    ]


def test_a_file_sends_no_escape_codes(run_qhost, tmp_path):
    codes = "\x1b[2J\x9b\x07\u202e"
    assert run_qhost("-e", 'require("qhost.tokenizer").write_byte_level("model")').returncode == 0
    file = json.loads((tmp_path / "model/tokenizer.json").read_text())
    file["added_tokens"].append(file["added_tokens"][0] | {"id": 261, "content": codes})
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(file))
    (tmp_path / "data").write_text(
        f"{json.dumps({'prompt': codes, 'completion': 1})}\n{json.dumps({codes: 1})}"
    )
    shown, refused = (
        run_qhost(RECIPES / "sft.lua", "model=model", "data=data", f"preview={n}") for n in (1, 2)
    )
    assert r'"\x1b[2J\xc2\x9b\x07\xe2\x80\xae"' in shown.stdout
    assert "data:2: the record has no 'prompt'" in refused.stderr
    assert not set("\x1b\x9b\x07") & set(shown.stdout + refused.stderr)
