"""Names in any script, in the LaTeX tables."""

import shutil
import subprocess

import pytest

from nnunet_sunetpp.report.publication import Table

NAMES = {
    "Läsion": r"L\"{a}sion",
    "re\u0301nal": r"r\'{e}nal",
    "łącznie": r"{\l}acznie",
    "β-cell ≥ 5 µm": r"$\beta$-cell $\geq$ 5 $\mu$m",
    "ήπαρ": "ipar",
    "печень": "pechen'",
    "肝脏": "GanZang",
    "\N{FULLWIDTH PERCENT SIGN}": r"\%",
}


def write_latex_table(directory, names):
    Table("t", "Größe", {"Label": "{name}"}, [{"name": n} for n in names], "Ω").write(directory)
    return (directory / "t.tex").read_text(encoding="ascii")


def test_table_write_converts_unicode_names_to_ascii_latex(tmp_path):
    lines = write_latex_table(tmp_path, NAMES).splitlines()
    assert all(rf"{expected} \\" in lines for expected in NAMES.values())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_table_write_output_compiles_with_pdflatex_for_every_script(tmp_path):
    codes = [*range(1, 0x3400), *range(0x3400, 0xD7A0, 53), *range(0xF900, 0x1FA00, 7)]
    rows = ["".join(map(chr, codes[k : k + 150])) for k in range(0, len(codes), 150)]
    write_latex_table(tmp_path, [*NAMES, *rows])
    # The three rules are all that the table takes from booktabs, which a small TeX lacks.
    rules = "".join(rf"\let\{name}rule\hline" for name in ("top", "mid", "bottom"))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{graphicx}}{rules}"
        r"\begin{document}\input{t}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-1500:]
