"""The REPL and the progress line, on a pipe and in a pseudo-terminal."""

import re
import select

import pytest
from terminal import COLUMNS, CTRL_A, CTRL_C, CTRL_D, UP


def test_repl_edits_lines_and_keeps_history(terminal):
    repl = terminal()
    repl.prompt()
    assert repl.enter(f"2{CTRL_A}4") == "42\n"
    assert repl.enter("function double(x)") == ">"
    assert repl.enter("return 2 * x end") == ""
    assert repl.enter("double(4), #'é'") == "8\t2\n"
    assert repl.enter("'kept' .. 1") == '"kept1"\n'
    repl.send(CTRL_D)
    assert repl.wait() == 0

    repl = terminal()
    repl.prompt()
    assert repl.enter(UP) == '"kept1"\n'


def test_errors_and_ctrl_c_lose_nothing(terminal):
    repl = terminal()
    repl.prompt()
    repl.enter("local kept = 5")
    assert "unknown global 'kpet' (did you mean 'kept'?)" in repl.enter("kpet")
    repl.send("print('run' .. 'ning') while true do end\r")
    repl.expect("running")
    repl.send(CTRL_C)
    assert "qhost: interrupted" in repl.prompt()
    assert repl.enter("kept") == "5\n"


def test_ctrl_c_drops_unfinished_input(terminal):
    repl = terminal()
    repl.prompt()
    assert repl.enter("if true then") == ">"
    for _ in range(30):  # a signal that arrives just before the editor's read goes unseen
        repl.send(CTRL_C)
        if select.select([repl.descriptor], [], [], 1)[0]:
            break
    repl.prompt()
    assert repl.enter("1 + 1") == "2\n"


@pytest.mark.parametrize(
    "typed, printed",
    [
        ("1 +\n2", "3"),
        ("x = nil\nx, false", "nil\tfalse"),
        ("local a = 1 -- note\nlocal function f() return a end\nf()", "1"),
        ("{ 1, 'a', { b = 2, ['c d'] = {} } }", '{ 1, "a", { b = 2, ["c d"] = {} } }'),
        ("t = {}\nt.t = t\nt", "{ t = <cycle> }"),
        (r"'\27[0m\0é\194\155', '\255'", '"\\027[0m\\000é\\194\\155"\t"\\255"'),
        ("setmetatable({}, { __tostring = function() return 'mine' end })", "mine"),
        ("q == require 'qhost'", "true"),
    ],
)
def test_repl_on_a_pipe(run_qhost, typed, printed):
    result = run_qhost(input=typed)
    assert (result.returncode, result.stdout, result.stderr) == (0, printed + "\n", "")


def test_long_tables_are_wrapped_and_cut(run_qhost):
    lines = run_qhost(input="t = {} for i = 1, 1000 do t[i] = i end\nt").stdout.splitlines()
    assert len(lines) == 5 and lines[-2].endswith("... 950 more,")


def test_repl_on_a_pipe_goes_on_after_errors_and_fails(run_qhost):
    result = run_qhost(input="x = 1\nerror 'boom'\nx = = 2\nx\nif x then")
    assert (result.returncode, result.stdout) == (1, "1\n")
    assert re.fullmatch(r".*boom\n.*unexpected symbol.*\n.*'end' expected.*\n", result.stderr)


@pytest.mark.parametrize("ending, status", [("", 0), ("error 'late'", 1)])
def test_repl_after_a_recipe_has_its_locals(run_qhost, tmp_path, ending, status):
    (tmp_path / "r.lua").write_text(f"local policy = 'loaded'\n{ending}")
    result = run_qhost("-i", "r.lua", input="policy")
    assert (result.returncode, result.stdout) == (status, '"loaded"\n')


def work(seconds):
    return f"""
    local progress, clock = require "qhost.progress", require("qhost.native.system").clock
    local line, began = progress.new("work", {seconds}), clock()
    while clock() < began + {seconds} do
      line:update(clock() - began, "a\\27[2J\\n" .. ("界"):rep(50))
      os.execute "sleep 0.05"
    end
    line:update({seconds})
    progress.say "remark"
    line:finish()
    print "end"
    """


def test_progress_in_a_terminal(terminal):
    live, _, rest = terminal("-e", work(1.5)).expect("end").partition("\r\x1b[Kremark\r\n")
    frames = re.findall(r"\r([^\r\x1b]*)\x1b\[K", live)
    assert frames and "".join(f"\r{frame}\x1b[K" for frame in frames) == live
    assert all(len(frame) + frame.count("界") < COLUMNS for frame in frames)
    assert any(re.match(r"work +\d+% 0:0\d left  a\?\[2J\?界", frame) for frame in frames)
    assert re.search(r"\r\x1b\[Kwork \[#{16}\] 100% in 0:\d\d\r\n$", rest)


def test_progress_in_a_log(run_qhost):
    lines = run_qhost("-e", work(6)).stderr.splitlines()
    assert len(lines) == 3 and "a?[2J?界" in lines[0]
    assert lines[1] == "remark" and lines[2].startswith("work 100% in 0:")


def test_brief_work_shows_nothing(run_qhost):
    code = "local line = require('qhost.progress').new('work', 2) line:update(1) line:finish()"
    result = run_qhost("-e", code)
    assert (result.returncode, result.stderr) == (0, "")
