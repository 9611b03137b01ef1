"""recipes/mario.lua on the real libretro core, with the cartridge of tests/nes in place of the game."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
RECIPE = ROOT / "recipes/mario.lua"
SHORT = (
    "rank=4 warm_steps=0 groups=1 group_size=3 max_rounds=1 max_turns=4 evaluation_episodes=1 random_start=3"
)

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc65") and list(Path("/usr/lib").glob("*/libretro/nestopia_libretro.so"))),
    reason="needs cc65 and libretro-nestopia",
)


@pytest.fixture(scope="module")
def rom(tmp_path_factory):
    path = tmp_path_factory.mktemp("nes") / "runner.nes"
    subprocess.run([ROOT / "tests/nes/build.sh", path], check=True)
    return path


def test_clones_take_turns_without_disturbing_each_other(run_qhost, rom):
    done = run_qhost(
        "-e",
        f"""local nes = require("qhost").env.nes {{ rom = "{rom}" }}
        local function ram(machine)
          local bytes = {{}}
          for address = 0, 2047 do bytes[#bytes + 1] = machine:peek(address) end
          return table.concat(bytes, " ")
        end
        for _ = 1, 10 do nes:press "start" end
        nes:record()
        local a, b, idle = nes:clone(), nes:clone(), nes:clone()
        local function buttons(frame) return frame < 20 and "right B" or "right A" end
        for frame = 1, 40 do a:press(buttons(frame)) end
        for frame = 1, 40 do
          b:press(buttons(frame))
          idle:press ""
          if frame == 25 then b:gif() end
        end
        print(ram(a) == ram(b), a:gif() == b:gif(), a:peek(0x86), idle:peek(0x86), nes:peek(0x86))
        print(select(2, pcall(a.press, a, "rihgt")), select(2, pcall(a.peek, a, 2048)))""",
    )
    same, mistakes = done.stdout.splitlines()
    assert same.split()[:2] == ["true", "true"], done.stderr
    moved, idle, original = map(int, same.split()[2:])
    assert 40 + 19 * 3 + 21 < moved < 40 + 19 * 3 + 42 and idle == original == 40
    assert "did you mean 'right'" in mistakes and "2048 is not an address" in mistakes


def test_observations_rewards_and_endings_come_from_ram(run_qhost, rom):
    """Stands in for the player, and presses fixed buttons in the recipe's environment."""
    script = f"""require("qhost").env.player = function()
      return {{ play_groups = function(_, games)
        for _, buttons in ipairs {{ "RRLRRWJRRLRWLRRRJRRLRR", "RRRRR", "RRLRRWWWWWWWW", "RRLRRWJRRRR" }} do
          local game, seen, total, done = games[1]:clone(), {{}}, 0, false
          game:reset()
          while not done do
            seen[#seen + 1] = game:observe()
            local reward
            reward, done = game:step(buttons:sub(#seen, #seen))
            total = total + reward
          end
          local nes = game.now.nes
          local x, timer = 256 * nes:peek(0x6d) + nes:peek(0x86), 10 * nes:peek(0x7f9) + nes:peek(0x7fa)
          print(game:outcome(), total, x, timer, table.concat(seen, ","))
        end
        os.exit(0, true)
      end }}
    end
    dofile "{RECIPE}" """
    done = run_qhost("-e", script, f"rom={rom}", "warm_steps=0", "rank=1")
    games = [line.split() for line in done.stdout.splitlines()]
    assert [game[0] for game in games] == ["flag", "pit", "stuck", "enemy"], done.stderr
    for outcome, total, x, timer, _ in games:
        expected = (int(x) - 40) / 16 - 0.1 * (99 - int(timer)) + 20 * (outcome == "flag")
        assert float(total) == pytest.approx(expected)
    seen = games[0][4].split(",")
    assert seen[0] == "....._"  # the coin in the third column is no obstacle
    assert {"|.....", "___...", "....<.", "..F..."} <= set(seen)


def test_a_resumed_run_has_the_same_best_episode_and_animation(run_qhost, rom, tmp_path):
    for out, steps in ("unbroken", 2), ("resumed", 1), ("resumed", 2):
        done = run_qhost(
            "--device", "cpu", RECIPE, f"rom={rom}", *SHORT.split(), f"steps={steps}", f"out={out}"
        )
        assert done.returncode == 0, done.stderr
    for name in "best_episode.json", "best_episode.gif", "adapter/adapter_model.safetensors":
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()

    best = json.loads((tmp_path / "resumed/best_episode.json").read_text())
    assert best["reward"] == pytest.approx(sum(frame["reward"] for frame in best["frames"]))
    with Image.open(tmp_path / "resumed/best_episode.gif") as gif:
        first = gif.convert("RGB")
        gif.seek(gif.n_frames - 1)
        assert gif.n_frames > 3 * len(best["frames"]) and gif.convert("RGB").tobytes() != first.tobytes()
    sky = first.getpixel((128, 20))
    assert sky[2] > sky[0] + 100
    assert any(red > 150 and green < 70 for _, (red, green, _) in first.getcolors()), "the player is red"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rom: b"", "no iNES header"),
        (lambda rom: b"PK\3\4" + rom, "is an archive"),
        (lambda rom: rom[:9000], "has 9000 of 24592 bytes"),
        (lambda rom: rom[:6] + b"\xf1\x60" + rom[8:], "core can't run"),
        (lambda rom: rom[:16] + bytes(len(rom) - 16), "doesn't act as Super Mario Bros."),
    ],
)
def test_a_bad_rom_is_named(run_qhost, rom, tmp_path, damage, message):
    (tmp_path / "bad.nes").write_bytes(damage(rom.read_bytes()))
    done = run_qhost(RECIPE, "rom=bad.nes")
    assert done.returncode == 1 and "bad.nes" in done.stderr and message in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_missing_rom_or_core_is_named(run_qhost, rom):
    zlib = next(Path("/usr/lib").glob("*/libz.so.1"))
    for settings, message in [
        ([], "give rom=FILE"),
        (["rom=absent.nes"], "absent.nes"),
        ([f"rom={rom}", "core=absent.so"], "can't load the libretro core: ./absent.so"),
        ([f"rom={rom}", f"core={zlib}"], "is not a libretro core"),
    ]:
        done = run_qhost(RECIPE, *settings)
        assert done.returncode == 1 and message in done.stderr


@pytest.mark.skipif(not os.environ.get("QHOST_LONG_TESTS"), reason="takes minutes; set QHOST_LONG_TESTS=1")
@pytest.mark.timeout(3600)
def test_the_recipe_learns(qhost, rom, tmp_path):
    subprocess.run([qhost, RECIPE, f"rom={rom}", f"out={tmp_path}"], check=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["after"]["flag_rate"] >= summary["before"]["flag_rate"] + 0.3
