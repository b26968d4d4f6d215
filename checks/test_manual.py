"""The manual is true: its commands run, its links resolve, and every `--help` has an example."""

import contextlib
import itertools
import os
import re
import signal
import subprocess

import pytest
from commands import ROOT
from markdown_it import MarkdownIt
from serving import free_port
from test_gguf_chats import ollama  # noqa: F401 - a fixture

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

TASKS = "tutorial pretrain align distill ship serve python smaller-types mlx".split()

# Other stages of `.ci/run` build, install and test.
BUILDS = re.compile(r"^(cargo |pip install |python .*grpo\.py|\.ci/run).*$", re.M)
# The two commands that need the internet get stand-ins.
OFFLINE = """
git() { mkdir task-specific-datasets && cp -r "$BANKING" task-specific-datasets/banking_data; }
hf() { test "$1" = upload && grep -q '^library_name: ' "$3/README.md"; }
"""
SHORT_RUNS = """
import anetrain, functools
anetrain.Model.train = functools.partialmethod(anetrain.Model.train, steps=2)
anetrain.Model.generate = functools.partialmethod(anetrain.Model.generate, max_tokens=8)
"""


def tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        yield token
        yield from token.children or []


def shortened(line):
    """A command line, with a long run cut to two steps and generation to a few tokens."""
    if "anetrain train " in line and "--resume" not in line:
        line = re.sub(r" --(steps|epochs)[ =]\d+", "", line)
        return line.replace("anetrain train ", "anetrain train --steps 2 ")
    if found := re.search("anetrain generate |mlx_lm.generate ", line):
        line = re.sub(r" --max-tokens[ =]\d+", "", line)
        return line.replace(found[0], f"{found[0]}--max-tokens 8 ")
    return line


def script_of(page):
    """The page's blocks in order. Neighbouring blocks of Python are one program."""
    script, fences = OFFLINE, [token for token in tokens(page) if token.type == "fence"]
    for language, blocks in itertools.groupby(fences, lambda token: token.info):
        code = "".join(token.content for token in blocks)
        if language == "python":
            script += f"python - <<'END_OF_PYTHON'\n{SHORT_RUNS}{code}END_OF_PYTHON\n"
        else:
            assert language == "sh", "every block of a task is run"
            lines = BUILDS.sub("", code.replace("\\\n", " ")).split("\n")
            script += "\n".join(map(shortened, lines))
    return script.replace("8080", str(free_port()))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{task}.md" for task in TASKS)])
def test_the_commands_of_a_page_run_in_an_empty_folder(anetrain, shared, page, tmp_path, request):
    script = script_of(ROOT / page)
    assert re.search(r"anetrain( |\.Model\()", script)
    folders = f"{anetrain.binary.parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": folders, "BANKING": str(shared / "data/banking")}
    if "\nollama " in script:
        environment["OLLAMA_HOST"] = request.getfixturevalue("ollama").host
    with (tmp_path / ".log").open("w+", errors="replace") as log:
        shell = subprocess.Popen(
            ["bash", "-euxo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = shell.wait(timeout=900)
        finally:
            # A page may leave a server running.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        log.seek(0)
        assert status == 0, log.read()[-4000:]


def helps(anetrain, command=()):
    """Each command, subcommands included, with its help."""
    text = anetrain(*command, "--help").stdout
    yield command, text
    listed = re.search(r"^Commands:\n(.*?)\n\n", text, re.M | re.S)
    for name in re.findall(r"^  (\w+)", listed[1], re.M) if listed else []:
        if name != "help":
            yield from helps(anetrain, (*command, name))


def test_every_help_has_an_example_of_its_own_command(anetrain):
    found = dict(helps(anetrain))
    assert {("train",), ("bench", "peak"), ("mil", "check")} <= found.keys()
    for command, text in found.items():
        examples = text.partition("\nExample")[2]
        assert " ".join(("anetrain", *command)) in examples, f"{command} has no example"


def test_every_option_that_a_page_or_an_example_gives_exists(anetrain):
    found = dict(helps(anetrain))
    code = [t.content for p in PAGES for t in tokens(p) if t.type in ("fence", "code_inline")]
    code += [text.partition("\nExample")[2] for text in found.values()]
    for line in re.findall(
        r"(?<![\w/-])anetrain ([^\n|#;&>]*)", "\n".join(code).replace("\\\n", " ")
    ):
        words = tuple(line.split())
        if command := max((c for c in found if words[: len(c)] == c), key=len):
            for option in re.findall(r"(?<!\S)--[a-z][\w-]*", line):
                assert re.search(rf"^ +(-\w, )?{option}\b(?!-)", found[command], re.M), line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in tokens(page))
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} <= set(links(PAGES[0]))


def test_the_hardware_page_has_every_rule_that_the_code_cites():
    listed = set(re.findall(r"^\| (R\d+) \|", (ROOT / "docs/hardware.md").read_text(), re.M))
    sources = [*ROOT.glob("crates/*/src/**/*.rs"), *PAGES]
    cited = {rule for path in sources for rule in re.findall(r"\bR\d+\b", path.read_text())}
    assert "R46" in cited
    assert cited <= listed
