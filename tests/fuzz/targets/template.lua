-- A chat template. It renders a chat, whose mask is then found.
local filters = require "qhost.jinja.filters"
local json = require "qhost.json"
local tests = require "qhost.jinja.tests"
local tiny = require "tests.fuzz.tiny"

local CHAT = json.decode [[
  [{"role":"user","content":"é a"},
   {"role":"assistant","content":"b","tool_calls":[{"function":{"name":"f","arguments":{"x":[1.5,null]}}}]}]
]]

local LOOP = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
local SEEDS = {}
for i, source in ipairs {
  "{%- if add_generation_prompt -%} <|assistant|> {%+ elif x is defined %}a{% else %}{# b #}{% endif %}",
  "{% set ns = namespace(a=1) %}{% set ns.a = ns.a + 2 ** 3 // 2 % 5 - 1.5e1 / 4 %}{{ ns.a ~ -1 }}",
  "{% macro f(a, b=2) %}{{ a * b }}{% endmacro %}{{ f('x', b=3) }}{% set y %}z{% endset %}{{ y in 'xyz' }}",
  "{% for k, v in {'a': [1, (2, 3)]}.items() if v %}{{ loop.cycle(k, v) }}{% break %}{% else %}{% endfor %}",
  "{{ chat[1].tool_calls | tojson(indent=2) }}{{ messages[::-1] | map(attribute='role') | join(', ') }}",
  "{{ ' a,b '.strip().split(',', 1)[-1].replace('b', \"\\u00e9\\n\")[0:2] }}{{ '{} {}'.format(1, none) }}",
  "{{ range(1, 9, 2) | select('odd') | sort(reverse=true) | list if 1 < 2 <= 3 and not false else 0 }}",
  "{% raw %}{{{% endraw %}{% filter upper %}a{% endfilter %}{{ strftime_now('%Y') | int | string | indent(2) }}",
  "{{ messages | selectattr('role', 'equalto', 'user') | first | dictsort }}{{ dict(a=1).get('b', 2.0) }}",
} do
  SEEDS[i] = { source }
end
SEEDS[#SEEDS + 1] = { LOOP .. SEEDS[1][1] }

return function(scratch)
  local tokenizer = tiny.tokenizer(scratch)

  -- A template that loops over nothing gets a lone question, which needs no mask.
  local function run(source)
    tokenizer._templates.default = { source = source, name = "template" }
    tokenizer:chat(source:find " in messages" and CHAT or { CHAT[1] }, { variables = { chat = CHAT } })
  end

  local words =
    [[{{ }} {% %} {%- -%} {# #} if elif else endif for in endfor set endset macro endmacro break continue
    generation endgeneration recursive not and or is none true false messages chat loop .index0 .revindex .last .previtem
    .nextitem .length .keys() .values() .lower() .title() .rsplit( .lstrip( .startswith( .endswith( .find( .count( .join(
    .index( .splitlines() raise_exception( range( [] {} () '' 1e308 9007199254740993 -1 0.5 ** // [::0] %s {0} \x \U ]]
  local names = { words, "|" .. table.concat(json.keys(filters), " |"), table.concat(json.keys(tests), " ") }
  return { run = run, seeds = SEEDS, words = table.concat(names, " ") }
end
