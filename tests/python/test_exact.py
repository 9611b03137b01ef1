"""The sampler's log-probs equal the trainer's bit for bit, on the default device."""

import json
import shutil

import pytest
from conftest import ROOT

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="CPU ranks need OpenMPI")
SHARDED = [
    pytest.param(4, layout, marks=needs_mpi)
    for layout in ["tp=4,ep=4", "ep=4", "tp=4,ep=2,kv=4", "tp=2,ep=2,etp=2"]
]


@pytest.mark.parametrize(("ranks", "layout"), [(1, "tp=1"), *SHARDED])
def test_the_gap_is_zero_and_training_repeats(run_qhost, ranks, layout):
    flags = ["--ranks", str(ranks), "--parallel", layout]
    settings = [f"model={ROOT}/tests/cases/glm_sharded/model", "tokens=70", "new_tokens=6"]
    result = run_qhost(*flags, ROOT / "tools/check_exact.lua", *settings)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)
    assert found["largest_gap"] == found["backward_gap"] == 0
    assert found["repeats"] and found["tokens"] > 300 and found["adapter_effect"] > 1e-3


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "tp=1"),
        pytest.param(2, "ep=2", marks=needs_mpi),
        pytest.param(4, "tp=2,ep=4,kv=2", marks=needs_mpi),
    ],
)
def test_the_gap_is_zero_while_requests_join_and_leave(run_qhost, ranks, layout):
    flags = ["--ranks", str(ranks), "--parallel", layout]
    drafter = "siblings" if layout == "ep=2" else "mtp"
    settings = [f"model={ROOT}/tests/mtp_case", f"speculate={drafter}"]
    result = run_qhost(*flags, ROOT / "tools/check_traffic.lua", *settings)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)
    assert found["largest_gap"] == 0 and found["tokens"] > 300
    assert found["preemptions"] > 0 and found["accepted_drafts"] > 0
    assert found["homes"] == (2 if "kv=2" in layout else 1)


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_5_moe"])
def test_the_gap_is_zero_with_windows_and_recurrent_states(run_qhost, case):
    def run(tool, *settings):
        result = run_qhost(ROOT / "tools" / tool, f"model={ROOT}/tests/cases/{case}/model", *settings)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)

    assert run("check_exact.lua", "new_tokens=6")["largest_gap"] == 0
    traffic = run("check_traffic.lua")
    assert traffic["largest_gap"] == 0 and traffic["preemptions"] > 0 and traffic["accepted_drafts"] > 0
    assert run("bench/model.lua", "seeded=true", "exact=true", "runs=1", "grpo=2x4x30x8")["logp_gap"] == 0


@needs_mpi
def test_ranks_choose_the_same_drafts_under_auto(run_qhost, tmp_path):
    (tmp_path / "auto.lua").write_text(f"""
        local q = require "qhost"
        local model, accepted = q.load "{ROOT}/tests/mtp_case", 0
        for seed = 1, 100 do -- whether it drafts depends on the clock
          local o = {{ n = 3, max_tokens = 40, allowed = {{ 3, 4 }}, temperature = 0.2, seed = seed }}
          local drafted = model:sample({{ {{ 5 }}, {{ 6, 7 }} }}, o)
          o.speculate = false
          for i, group in ipairs(model:sample({{ {{ 5 }}, {{ 6, 7 }} }}, o)) do
            for j, plain in ipairs(group) do
              assert(table.concat(plain.sample_logp, " ") == table.concat(drafted[i][j].sample_logp, " "))
              accepted = accepted + drafted[i][j].accepted_drafts
            end
          end
          if seed >= 4 and accepted > 0 then break end
        end
        print(accepted)
    """)
    result = run_qhost("--ranks", "2", "--parallel", "ep=2", tmp_path / "auto.lua")
    assert result.returncode == 0 and int(result.stdout) > 0, result.stderr
