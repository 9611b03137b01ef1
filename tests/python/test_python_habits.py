"""What someone who knows Python is told, in a recipe, after -e and in the REPL."""

import pytest

FROM_1 = "a Lua list runs from x[1] to x[#x]"


@pytest.fixture(params=["recipe", "-e", "repl"])
def run(request, run_qhost, tmp_path):
    def run(source):
        if request.param == "repl":
            return run_qhost(input=source.replace("\n", " "))
        (tmp_path / "mine.lua").write_text(source)
        return run_qhost("mine.lua") if request.param == "recipe" else run_qhost("-e", source)

    return run


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("local a = 1\nif a != 2 then end", "Lua writes != as ~="),
        ("local a = 1\r\na += 1\r\n", "x = x + 1"),
        ("print(2 ** 3)", "x ^ y"),
        ("print(7 // 2)", "math.floor"),
        ("local xs = [1, 2]", "{ 1, 2 }"),
        ("local d = {'k': 1}", "{ key = value }"),
        ("def f(x):\n  return x", "local function"),
        ("local a = None", "unknown global 'None'; Lua writes None as nil"),
        ("print(len({}))", "#x"),
        ("local xs = { {} }\nprint(xs[0].text)", FROM_1),
        ("local xs = { 1 }\nprint(xs[-1] + 1)", FROM_1),
        ("local xs = { {} }\nlocal first = xs[0]\nprint(first.text)", FROM_1),
        ("local xs = { 1 }\nfor i = 0, #xs - 1 do\nprint(xs[i] + 1)\nend", FROM_1),
        ("local xs = { 'a' }\nstring.rep(xs[0], 2)", FROM_1),
    ],
)
def test_a_habit_is_recognised(run, source, hint):
    done = run(source)
    assert done.returncode == 1 and hint in done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "local a = 'x != y' )",
        "local a = ) -- a += 1",
        "local xs = { [0] = 1 }\nprint(xs[2] + 1)",
        "local xs = { [0] = 1 }\nerror('bad ' .. xs[0])",
    ],
)
def test_other_errors_get_no_hint(run, source):
    done = run(source)
    assert done.returncode == 1 and "Lua" not in done.stderr


def test_print_shows_tables(run):
    own = "setmetatable({}, { __tostring = function() return 'own' end })"
    assert (
        run(f"print({{ 1, k = {{ 'a' }} }}, nil, 'text', {own})").stdout
        == '{ 1, k = { "a" } }\tnil\ttext\town\n'
    )
