"""The manual: its links lead somewhere, and its examples run.

A page's code blocks run in order, in one empty folder that has `recipes/` and `tools/`. The fence says how:

    ```sh              Run by bash. `qhost` uses the CPU, and a recipe gets those of SHORT that it declares.
    ```sh server       One `qhost serve --port 30000`, left running. Later blocks get its real port.
    ```lua             All of a page's are one script, which runs in the place of the last.
    ```LANG file=NAME  Written to that file, or applied to it if LANG is diff.
    ```LANG no-run     Needs a GPU, a download or more context. Its syntax and its paths are checked.

Blocks in other languages are only shown. The tutorial's $MODEL, $TRAIN and $TEST are small stand-ins.
"""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
FENCE = re.compile(r"^```(\w*) ?(.*)\n((?s:.*?))^```$", re.M)
SHORT = {"steps": 3, "rank": 4, "warm_steps": 1}


def name(page):
    return page.name


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))


def apply_diff(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


class Reader:
    """Follows a page, as someone at a shell would."""

    def __init__(self, qhost, folder, servers):
        self.qhost, self.folder, self.servers = [str(qhost), "--device", "cpu"], folder, servers
        self.address = "127.0.0.1:30000"
        self.short, self.variables = SHORT, {}
        for shared in "recipes", "tools":
            (folder / shared).symlink_to(ROOT / shared)

    def shell(self, script):
        function = f'qhost() {{ {shlex.join(self.qhost)} "$@"; }}\n'
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", function + script],
            cwd=self.folder,
            env={**os.environ, **self.variables, "no_proxy": "127.0.0.1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done

    def shorten(self, command):
        program = re.match(r"qhost (\S+\.lua|eval) ?(?!.*--help)", command)
        if not program:
            return command
        declared = self.shell(f"qhost {program[1]} --help").stdout
        short = [f"{key}={value}" for key, value in self.short.items() if f"\n  {key}=" in declared]
        return " ".join([command, *short])

    def serve(self, command):
        arguments = shlex.split(command.replace("--port 30000", "--port 0"))[1:]
        server = subprocess.Popen(
            [*self.qhost, *arguments], cwd=self.folder, stdout=subprocess.PIPE, text=True
        )
        self.servers.enter_context(server)
        self.servers.callback(server.terminate)
        self.address = server.stdout.readline().split("http://")[1].strip()

    def follow(self, page):
        blocks = FENCE.findall(page.read_text())
        script = [text for language, mark, text in blocks if (language, mark) == ("lua", "")]
        for language, mark, text in blocks:
            assert re.fullmatch(r"|no-run|server|file=\S+", mark), mark
            if mark.startswith("file="):
                path = self.folder / mark.removeprefix("file=")
                path.write_text(apply_diff(path.read_text(), text) if language == "diff" else text)
            elif mark == "server":
                self.serve(text)
            elif (language, mark) == ("sh", ""):
                for command in text.replace("\\\n", "").replace("127.0.0.1:30000", self.address).splitlines():
                    self.shell(self.shorten(command.split(" #")[0]))
            elif (language, mark) == ("lua", "") and text is script[-1]:
                (self.folder / "page.lua").write_text("".join(script))
                self.shell("qhost page.lua")
            elif (language, mark) == ("lua", "no-run"):
                (self.folder / "fragment.lua").write_text(text)
                self.shell("""qhost -e 'assert(loadfile "fragment.lua")'""")
            elif (language, mark) == ("sh", "no-run"):
                self.shell(f"bash -n -c {shlex.quote(text)}")


@pytest.fixture
def reader(qhost, tmp_path):
    with ExitStack() as servers:
        yield Reader(qhost, tmp_path, servers)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"(?<![\w/])(?:recipes|tools|tests|host|kernels|lua)/[\w/.]*\w", page.read_text()):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert {ROOT / path for path, _ in links(PAGES[0])} >= set(PAGES[1:])


def test_the_code_names_only_pages_that_exist():
    for folder in "lua", "host", "kernels", "recipes", "tools":
        for source in filter(Path.is_file, (ROOT / folder).rglob("*")):
            for path, anchor in re.findall(r"\b(docs/\w+\.md)#?([\w-]*)", source.read_text(errors="replace")):
                assert ROOT / path in PAGES and (not anchor or anchor in anchors(ROOT / path)), source


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=name)
def test_the_examples_run(reader, page):
    reader.follow(page)


def test_the_tutorial_does_what_it_says(reader, tmp_path):
    def first_step(run):
        return json.loads((tmp_path / "runs" / run / "metrics.jsonl").read_text().splitlines()[0])

    problems = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(12)]
    for file, part in ("train.jsonl", problems[:10]), ("test.jsonl", problems[10:]):
        (tmp_path / file).write_text("".join(json.dumps(problem) + "\n" for problem in part))
    reader.variables = {"MODEL": "builtin:glm-mini-bf16", "TRAIN": "train.jsonl", "TEST": "test.jsonl"}
    reader.short = {**SHORT, "steps": 2, "held_out": 2, "groups": 2, "max_tokens": 12, "minibatches": 1}
    reader.follow(TUTORIAL)

    grpo, own = first_step("concise"), first_step("best")
    terms = grpo["reward_terms"]
    assert terms["concise"] < 0
    assert grpo["reward_mean"] == pytest.approx(terms["correct"] + 0.1 * terms["concise"])
    # On the same samples, and with every ratio at 1, the new loss has another gradient.
    assert own["reward_terms"] == terms and own["logp_gap"] == 0
    assert own["grad_norm"] > 0 and own["grad_norm"] != pytest.approx(grpo["grad_norm"], rel=0.05)
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 2
    assert (tmp_path / "merged/model.safetensors").exists()
