#!/usr/bin/env bash
# usage: tools/record_release.sh QHOST FOLDER
# Records what a binary writes, for tests/python/test_released.py. FOLDER/recipes holds that release's recipes.
# Run it once for each new checkpoint format, and never again for that folder.
set -euo pipefail
qhost=$(realpath "$1")
cd "$2"

for n in {0..19}; do
  echo "{\"prompt\": \"Say $((n % 10))\", \"answer\": $((n % 10))}"
done >questions.jsonl

# The run is cut off in step 5, so its metrics are one step ahead of its checkpoint.
cut_off='local q = require "qhost"
local open = q.run
function q.run(...)
  local run = open(...)
  local steps = run.steps
  function run.steps(...)
    local next_step = steps(...)
    return function()
      local step = next_step()
      return step == 5 and os.exit(9) or step
    end
  end
  return run
end'

record() {
  local name=$1
  shift
  local arguments=("recipes/$name.lua" steps=6 save_every=3 rank=1 targets=down_proj "$@")
  mkdir "$name"
  echo "${arguments[*]}" >"$name/arguments"
  "$qhost" --device cpu -e "$cut_off" "${arguments[@]}" "out=$name/run" || (($? == 9))
  find "$name/run" -mindepth 1 -maxdepth 1 ! -name checkpoints ! -name run.json ! -name config.json \
    ! -name metrics.jsonl ! -name recipe.lua -exec rm -r {} +
  find "$name/run/checkpoints" -mindepth 1 -maxdepth 1 | sort | head -n -1 | xargs -r rm -r
  cp -r "$name/run" resumed
  "$qhost" --device cpu "${arguments[@]}" out=resumed
  cp resumed/adapter/adapter_model.safetensors resumed/summary.json "$name"
  rm -r resumed
}

record sft held_out=8
record grpo_dapo warm_steps=5 warm_batch_size=16 groups=2 group_size=4
record grpo_text data=questions.jsonl max_tokens=16 held_out=2
