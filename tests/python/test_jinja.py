"""Templates render as Jinja2 renders them under transformers' settings."""

import json
from datetime import datetime
from pathlib import Path

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

RENDER = """
local json, template, values = require "qhost.json", require "qhost.jinja.template", require "qhost.jinja.values"
local job = json.read("job.json")
local variables = values.import(job.variables, "variables").map
print(json.encode((template.compile(job.source, "test"):render(variables))))
"""

VARIABLES = {
    "text": ' \u3000Héllo wörld,\nit\'s "two" lines\t\xa0',
    "numbers": [3, 1, 2],
    "schema": {"type": "array", "items": {"z": [1.5, None, True], "a": {}}, "é😀": "\x01\x7f\\", "none": []},
    "tools": [{"function": {"name": "look", "description": "Looks.", "parameters": {}}}],
    "messages": [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "a", "reasoning_content": " old "},
        {"role": "user", "content": "r"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {"b": 1, "a": 2}}}]},
    ],
    "add_generation_prompt": True,
    "enable_thinking": False,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, -7 % 3, 2 ** 3 ** 2, 4 / 2, 1 / 3, 1.5 * 2, 1e-5, 1e16, 1_000, -0, true + 1
'a' ~ 1 ~ none ~ missing, 'a' 'b' + "c", '-' * 3, 2 * [0], [1] + [2], (1,), (), {'a': {'b': 1}}
'\n\t\\\'\x41\u00e9\U0001F600\101', "it's", 'say "a"', '}} %}'
1 < 2 < 3, 2 < 1 < 3, 1 == 1.0, [1, 2] < [1, 3], 'a' >= 'b', {'a': 1} == {'a': 1}, [1] == (1,), none != 0
'é' in text, 'x' not in text, 'type' in schema, 2 in numbers, 1 in missing, not 1 in numbers
0 or '' or 'last', 1 and [] and 2, not 0.0, ('a' if 0) ~ 'b', 1 if 0 else 2 if 0 else 3
text[2], text[-1], text[2:7], text[::-1], numbers[1:], numbers[:-1], numbers[::-2], numbers[9:], numbers[-9:2]
numbers.0, [[1, 2]].0.1, numbers[7] is defined, schema['items'], schema.items is mapping, schema.other is defined
text.strip(), text.lstrip(), text.rstrip(), 'éxaxé'.strip('éx'), text.split(), text.split(none, 1), text.split('l')
'a.b.c'.split('.', 1), 'a.b.c'.rsplit('.', 1), text.splitlines(), text.replace('l', 'L', 2), text.count('l')
text.upper(), 'ÉA'.lower(), 'éA b'.capitalize(), text.title(), 'ß'.upper(), text.find('w'), text.find('?')
text.startswith(('a', ' ')), 'ab'.endswith('b'), 'b'.endswith('ab'), 'a'.endswith(''), '12'.isdigit()
', '.join(['a', 'b']), '{} and {}'.format(1, 'b'), numbers.index(2)
schema.items() | list, schema.keys() | list, schema.values() | list, schema.get('x'), schema.get('x', false)
schema | tojson, schema | tojson(indent=2), schema | tojson(ensure_ascii=true, sort_keys=true)
schema | tojson(separators=(',', ':')), text | tojson, {1: (2,)} | tojson, schema | string
text | trim, text | length, text | upper, text | title, 'aB' | capitalize, 12 | replace(1, 3), 'a' | safe ~ 1
'a\n\nb' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb\n' | indent('> ')
missing | default('d'), '' | default('d'), '' | d('d', true), none | default(1), missing | length
'12' | int, '1.9' | int, 'x' | int(7), '2' | float, 'x' | float, -3 | abs, -1.5 | abs
numbers | first, numbers | last, numbers | sort, numbers | sort(reverse=true), numbers | reverse | list
numbers | min, numbers | max, numbers | sum, numbers | join('-'), ['b', 'A', 'a'] | sort, 'abA' | unique | list
schema | dictsort | map('first') | list, schema | items | list | length, messages | sort(attribute='role')
messages | map(attribute='content', default='-') | list, tools | join(attribute='function.name')
numbers | select('odd') | list, numbers | reject('>', 1) | list, [0, 1] | select | list
messages | selectattr('role', 'in', ['user']) | list, messages | rejectattr('content') | list | length
1 is number, 1.0 is float, 1 is integer, true is boolean, none is none, 0 is false, false is false, text is string
schema is mapping, schema is iterable, 1 is iterable, text is sequence, missing is undefined, missing is not defined
4 is divisibleby 2, 3 is even, 1 is eq(1), 1 is in numbers, false is sameas false, range is callable
range(3) | list, range(5, 0, -2) | list, dict(a=1), dict([('a', 1)], b=2), namespace({'a': 1}).a
strftime_now('%Y %% %-m')
""".strip().splitlines()

STATEMENTS = [
    "a\n  {% if 1 %}\n  b\n\t{% endif %}\nc\n",
    "a \n {%- if 1 -%} \n b {{- 1 -}} \n {#- c -#} d {% endif %} \ne\n\n",
    "  {%+ if 1 +%}\n  {{ 1 }}\n  {# c #}\n  {% endif %}  {% if 1 %}x{% endif %}",
    "a\r\n{% if 1 %}\r\nb{{ 'c\r\nd' }}{% endif %}\r\n",
    "{ a } {% raw %}\n{{ a }} {% b %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}{{ 1 | unheard_of }}{% endif %}",
    "{% for n in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}"
    "{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ n }}{{ loop.last }}{% endfor %}{% for n in missing %}{% else %}e{% endfor %}",
    "{% for i, (a, b) in [(0, 'xy')] %}{{ i, a, b }}{% endfor %}{% for key in schema %}{{ key }}{% endfor %}",
    "{% for a in numbers %}{% for b in numbers %}{% if b == 1 %}{% break %}{% endif %}{{ b }}{% endfor %}"
    "{% if a == 1 %}{% continue %}{% endif %}{{ loop.index }}{% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x, y }}{% set x = n %}{% set y = n %}{% endfor %}{{ x }}{{ y }}",
    "{% set s = namespace(n=0) %}{% for n in numbers %}{% set s.n = s.n + n %}{% endfor %}{{ s.n }}",
    "{% set a, b = 1, 2 %}{% if a %}{% set c = b %}{% endif %}{{ c }}",
    "{% set a %} x{{ 1 }} {% endset %}{% set b | trim | upper %} y {% endset %}{{ a, b }}",
    "{% filter upper %}a{{ 'b' }}{% endfilter %}",
    "{% macro f(a, b=a + 1, c=false) %}{{ a, b, c, late }}{% endmacro %}{% set late = 1 %}{{ f(1) ~ f(1, c=3) }}",
    "{% macro f(n, text) %}{{ n }}{{ text }}{{ f(n - 1) if n }}{% endmacro %}{{ f(3) | length }}",
]

FIXTURES = [path.read_text() for path in sorted((Path(__file__).parents[1] / "fixtures/templates").iterdir())]


def reference(source):
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["strftime_now"] = datetime.now().strftime
    return environment.from_string(source).render(VARIABLES)


@pytest.fixture
def render(run_qhost, tmp_path):
    def run(source):
        (tmp_path / "job.json").write_text(json.dumps({"source": source, "variables": VARIABLES}))
        result = run_qhost("-e", RENDER)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize("source", ["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS + FIXTURES)
def test_renders_as_jinja2(render, source):
    assert render(source) == reference(source)


def test_generation_tags_write_their_body(render):
    assert render("a{% generation %}\n{{ 1 }}{% endgeneration %}b") == "a1b"
