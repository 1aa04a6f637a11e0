"""Text, Markdown and LaTeX output, for tables with arbitrary text."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pylatexenc.latexencode import get_builtin_uni2latex_dict

from orchestrator.reporting.formatters import escape_latex, format_result_table
from orchestrator.reporting.result_table import ColumnHeader, ResultTable, TableCell
from orchestrator.reporting.text import escape_control_characters, format_rows
from tests.helpers.in_process_sweep import get_random_scores, run_cli, run_sweep
from tests.helpers.synthetic_data import create_node_dataset, write_npz


def create_table(rows):
    headers = [ColumnHeader("name"), ColumnHeader("value")]
    return ResultTable("Caption.", headers, [list(map(TableCell, row)) for row in rows], [])


def test_text_is_aligned_by_display_width_and_not_parsed_as_numbers():
    rows = [("007", "1e5"), ("图图图", "1.50")]
    expected = "name    value\n------  -----\n007     1e5\n图图图  1.50\n"
    assert format_rows("table", ["name", "value"], rows) == expected
    assert format_result_table(create_table(rows), "table") == f"{expected}\nCaption.\n"
    markdown = format_result_table(create_table([("007", "1e5")]), "markdown")
    assert re.search(r"\| 007 +\| +1e5 \|", markdown)


@given(st.text(st.characters() | st.sampled_from("\n\r\x1b\x01\u2028|")), st.integers(1, 40))
def test_each_row_is_one_whole_line(text, repeat_count):
    rows = [(name := f"a{text * repeat_count}z", "1")]
    for output in (
        format_rows("table", ["name", "value"], rows),
        format_result_table(create_table(rows), "table"),
    ):
        assert output.splitlines()[2].removeprefix(escape_control_characters(name)).strip() == "1"
    markdown_row = format_result_table(create_table(rows), "markdown").splitlines()[2]
    assert re.sub(r"\\.", "", markdown_row).count("|") == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a_b&50%#$", r"a\_b\&50\%\#\$"),
        (r"\input|x", r"{\textbackslash}input$|$x"),
        ("[a]--b-c", "{[}a{]}{-}-b-c"),
        ("−1.0 ± 2.0", r"$-$1.0 $\pm$ 2.0"),
        ("Łé α", r"{\L}\'e \ensuremath{\alpha}"),
        ("图Жą\n", "(U+56FE)(U+0416)(U+0105)(U+000A)"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_within_the_page_for_any_character(workspace, capsys):
    names = [r"=a_b&50%#$x^{\input|.npz", "[é]--图~<.npz"]
    for seed, name in enumerate(names):
        write_npz(name, create_node_dataset(seed=seed))
    grid = {"method": ["grace", "grace/no-high", "gpn"], "shot": [1, 2, 3, 4, 5], "split": [0, 1]}
    for directory, datasets in (("special", names), ("plain", "toy.npz")):
        run_sweep(directory, {"grid": grid | {"dataset": datasets}}, get_random_scores)
    commands = "table special", "table special --ablation", "compare plain grace gpn"
    body = "".join(run_cli(capsys, *command.split(), "--format", "latex") for command in commands)
    for code in {*range(0x400), *get_builtin_uni2latex_dict()}:
        body += "\\textbf{{{0}}}\\par {0}\\par\n".format(escape_latex(chr(code) * 2))
    Path("a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "a"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert not re.findall(r"Overfull \\hbox.*|Missing character.*", Path("a.log").read_text())


def test_text_module_imports_no_heavy_library():
    script = "import sys, orchestrator.reporting.text; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "numpy", "pandas", "pyarrow", "scipy", "tabulate"} & set(modules)
