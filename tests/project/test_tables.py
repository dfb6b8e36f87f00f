"""Files that differ never pass the validation contract, in any dialect, and equal ones do."""

import csv
import io
import json
import random

import h5py
import netCDF4
import numpy as np
import pytest

from quire.project.validation.contract import Artifact, Tolerances, ValidationContract
from quire.project.validation.outputs import compare_outputs


def check(folder, suffix, **tolerances):
    limits = Tolerances(**tolerances)
    artifact = Artifact(f"out{suffix}", reference=f"ref{suffix}", numerical_tolerances=limits)
    (finding,) = compare_outputs(ValidationContract(artifacts=(artifact,)), folder, lambda _: False)
    return finding


def texts(folder, actual, expected, suffix=".csv", **tolerances):
    for name, text in (("out", actual), ("ref", expected)):
        (folder / (name + suffix)).write_bytes(text if isinstance(text, bytes) else text.encode())
    return check(folder, suffix, **(tolerances or {"relative": 1e-6}))


@pytest.mark.parametrize("suffix", [".csv", ".dat"])
@pytest.mark.parametrize(
    ("form", "actual", "expected", "told"),
    [
        ("x;u\n1;{}\n", "-0,75", "0,75", "line 2, column 2: -0.75 where the reference has 0.75"),
        ("1;{}\n", "1,5", "1,05", "1.5 where the reference has 1.05"),
        ("1\t{}\n", "-0,75", "0,75", "-0.75 where"),
        ("u\n{}\n", "-0,75", "0,75", "more than one meaning"),
        ("u\n{}\n", "1,000", "1.0", "more than one meaning"),
        ("{}\n", "1,5", "1,05", "more than one meaning"),
        ("1,5 {}\n", "-0,75", "0,75", "more than one meaning"),
        ("name,u\nA,{}\n", "-0,75", "0,75", "more than one meaning"),
        ("1;{}\n", "1,234", "1234", "more than one meaning"),
        ("0,5;{}\n", "1.000", "1", "more than one meaning"),
        ("0.5\t{}\n", "10,5", "10,50", "more than one meaning"),
        ('x,u\n1,"{}"\n', "-0,75", "0,75", "-0.75 where"),
        ('x,u\n1,"{}"\n', "1,234.5", "2,234.5", "1234.5 where the reference has 2234.5"),
        ("a\tb\tc\n{}\n", "1\t\t3", "1\t3\t", "another length"),
        ("1\t2\t3\n{}\n", "\t1\t3", "1\t3\t", "another length"),
        ("1.0 2.0 3.0\n{}\n", "4.0     5.0", "4.0 5.0", "another length"),
        ("1,2.5\n{}\n", ",\n3,4.5", "3,4.5\n,", "shape mismatch"),
        ('name,u\nA,1\n"Well #B",{}\n', "1.5", "9.5", "line 3, column 2"),
        ('name,u\n"a\n# b, c",{}\n', "1.5", "9.5", "line 2, column 2"),
        ('name,u\n"a\n# {}",1\n', "b", "c", "words that differ"),
        ("name,u\nWell #B,{}\n", "1.5", "9.5", "line 2, column 2"),
        ("name,u\nWell 1 # B,{}\n", "1.5", "9.5", "line 2, column 2"),
        ("name,u\n#1,{}\nB,2\n", "1.5", "9.5", "line 2, column 2"),
        ("name,u\nB,2\n% error,{}\n", "1.5", "9.5", "line 3, column 2"),
        ("1 #B {}\n", "1.5", "9.5", "line 1, column 3"),
        ("x,u\n1,2\n{},3\n", "#N/A", "#REF!", "words that differ"),
        ("{}\n1,2.5\n", "x,u", "u,x", "the header differs at line 1"),
        ("{}\n1,2.5\n", "t,T", "T,t", "the header differs"),
        ("# {}\n1 2.5\n", "x u", "u x", "columns are in another order"),
        ("name,u\nA,{}\nB,1\n", "none", "lost", "the header differs at line 2"),
        ("{}B,1\n", "A,none\n", "", "only the output has `A, none`"),
        ("{}1,2.5\n", "ERROR did not converge\n", "", "only the output has `ERROR"),
        ("{}x,u\n1,2.5\n", "ERROR\n", "", "only the output has `ERROR`, at line 1"),
        ("x,u\n{}1,2.5\n", "ERROR\n", "", "the header differs at line 2: `ERROR`"),
        ("# x u\n{}1 2.5\n", "not converged\n", "", "only the output has `not, converged`"),
        ("u\n{}\n1\n", "#N/A", "#REF!", "the header differs at line 2"),
        ("1|2|3\n{}\n", "1||3", "1|3|", "another length"),
        ("1|2|3\n{}\n", "|1|3", "1|3|", "another length"),
        ("c {}\n", "-1,0000e+06", "-1,0000e+03", "more than one meaning"),
        ("u,u\n1,{}\n", "2", "3", "line 2, column 2"),
        ("x,u\n1,2\n3,4,{}\n", "5.5", "6.5", "line 3, column 3"),
        ("x,u\n1,{}\n", "(1.5)", "1.5", "words that differ"),
        ("x y\n{}\n1 2\n", "*** ***", "*** ***", "too wide to print"),
        ("1 {}\n", "1.0D-01", "1.0D+01", "0.1 where the reference has 10.0"),
        ("1 {}\n", "12.5-100", "12.5-200", "words that differ"),
        ("1 {}\n", "1e-400", "2e-400", "words that differ"),
        ("1 {}\n", "1_0", "10", "words that differ"),
        ("1 {}\n", "1.#QNAN", "1.#QNAN", "NaN in the output"),
    ],
)
def test_a_difference_is_found_and_named(tmp_path, suffix, form, actual, expected, told):
    finding = texts(tmp_path, form.format(actual), form.format(expected), suffix)
    assert not finding.passed
    assert told in finding.text


@pytest.mark.parametrize(
    ("actual", "expected", "tolerances"),
    [
        ("9007199254740993", "9007199254740992", {"ulp": 0}),
        ("9007199254740993.0", "9007199254740992.0", {"absolute": 0.5}),
        ("0.1000000000000000000000001", "0.1000000000000000000000002", {"relative": 1e-30}),
        ("total 1,000 cells", "total 2,000 cells", {"absolute": 1}),
        ("1 12:30:00", "1 13:30:00", {"absolute": 1}),
        ("scf 1\n!  energy = -15.8 Ry", "scf 1\n!  energy = -15.9 Ry", {}),
        ("Diverged\nenergy 1.5", "Converged\nenergy 1.5", {}),
        (b"1 \xb5m", b"1 \xe5m", {}),
    ],
)
def test_no_digit_or_word_is_lost(tmp_path, actual, expected, tolerances):
    assert not texts(tmp_path, actual, expected, ".log", **tolerances).passed
    assert texts(tmp_path, actual, actual, ".log", **tolerances).passed


@pytest.mark.parametrize(
    "actual",
    [
        "Name;U\r\nWell B;1.234,5\r\n\r\nC;-0\r\n;\r\n",
        'sep=,\n"name","u"\n"Well B","1,234.5"\n"C","0"\n',
        "\nname\tu\nWell B\t1 234,5\nC\t0,0\n".encode("utf-16"),
        "# made on 2024-01-31 at 9\nname, u\nWell B, 1.2345D+03\n# 2 rows\nC, 0,\n",
    ],
)
def test_a_table_saved_another_way_is_equal(tmp_path, actual):
    finding = texts(tmp_path, actual, "name,u\nWell B,1234.5\nC,0\n", relative=0)
    assert finding.text == "2 finite numbers within tolerance of ref.csv."


@pytest.mark.parametrize("above", ["# x u\n", "Results\nx u\n"])
def test_the_reference_may_say_more_above_its_table(tmp_path, above):
    assert texts(tmp_path, "x u\n1 2.5\n", f"{above}1 2.5\n", ".dat").passed


@pytest.mark.parametrize(
    ("form", "actual", "expected", "tolerance"),
    [
        (" 2.0{}\n", "-200", "-100", {"absolute": 1e-12}),
        (" 2.0 -99 1.0E-05\n 2.0{} 1.0E-05\n", "-200", "-100", {"absolute": 1e-12}),
        ("   99 999.5\n  100{}\n", "1234.9", "1234.5", {"relative": 1e-6}),
        ("  100{}\n  101 999.5\n", "1234.9", "1234.5", {"relative": 1e-6}),
        ("0.123456 99\n0.123456{}\n", "999", "100", {"relative": 1e-5}),
        ("step 9999 999\ndone 1 of 2\nstep 9999{}\n", "1001", "1000", {"relative": 1e-6}),
        ("# log\n" + "dt 1.0\n" * 600 + " 99 9.5\n100{}\n", "10.6", "10.5", {"relative": 1e-4}),
    ],
    ids=range(7),
)
def test_no_tolerance_covers_fields_that_touch(tmp_path, form, actual, expected, tolerance):
    same = form.format(expected)
    assert texts(tmp_path, same, same, ".dat", **tolerance).passed
    found = texts(tmp_path, form.format(actual), same, ".dat", **tolerance)
    assert not found.passed
    assert "may be two fields run together: 1, first at line" in found.text


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (" 1 0.12E-98\n 2 0.57-130\n", " 1 0.12E-98\n 2 0.12-105\n"),
        ("  1.500 -1.000\n  1.500-10.000\n", "  1.500 -1.000\n  1.500 -9.999\n"),
        ("  1.500 -1.000\n  1.501-10.001\n", "  1.500 -1.000\n  1.500-10.000\n"),
    ],
)
def test_fields_that_touch_in_only_one_way_have_their_tolerance(tmp_path, actual, expected):
    assert texts(tmp_path, actual, expected, ".dat", absolute=0.002).passed


def test_an_open_quote_fails_in_a_csv_file_and_is_text_in_a_log(tmp_path):
    form = 'a,1.5\n"b,2.5\nc,{}\n'
    assert "line 2 is not sound CSV" in texts(tmp_path, form.format(1), form.format(1)).text
    assert texts(tmp_path, form.format(1), form.format(1), ".log").passed
    assert "line 3" in texts(tmp_path, form.format(1), form.format(2), ".log").text


def test_a_log_passes_within_tolerance_and_tells_its_worst_difference(tmp_path):
    form = "Solver\nstep=1, E={}\n*** it's done ***\n" + "*" * 40 + "\nnorm: {} (1,024 cells)\n"
    finding = texts(
        tmp_path, form.format(1.001, 202.0), form.format(1.0, 200.0), ".log", relative=0.1
    )
    assert finding.passed, finding.text
    assert (finding.worst.absolute, finding.worst.relative) == (2, 0.01)
    assert str(finding.worst) == (
        "line 5, column 2: 202.0 where the reference has 200.0 (relative error 0.01 <= 0.1)"
    )
    assert texts(tmp_path, "1 2", "1 2.0").worst is None


@pytest.mark.parametrize(
    ("actual", "told"),
    [
        ('{"u": [[1], [2.0]],\n"ok": true}', "2 finite numbers within"),
        ('{"ok": true, "u": [[1], [2.5]]}', "worst at `$.u[1][0]`: 2.5 where"),
        ('{"ok": false, "u": [[1], [2]]}', "`$.ok`: `false` where the reference has `true`"),
        ('{"ok": true, "u": [[1, 2]]}', "`$.u[0][1]` where the reference has `$.u[1][0]`"),
        ('{"ok": true, "u": [[1], ["2"]]}', "words that differ"),
        ('{"ok": true, "u": [[1], [NaN]]}', "NaN in the output"),
        ('{"ok": false, "ok": true, "u": [[1], [2]]}', "the key `ok` is in one object twice"),
        ('{"ok": true, "u": [[1], [2]', "it is not valid JSON"),
    ],
)
def test_json_is_compared_by_path(tmp_path, actual, told):
    assert told in texts(tmp_path, actual, '{"ok": true, "u": [[1], [2]]}', ".json").text


def test_arrays_hide_no_difference_behind_a_mask_or_a_type(tmp_path):
    for name, value in (("out", 2), ("ref", 3)):
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "w") as file:
            file.createDimension("x", 2)
            variable = file.createVariable("u", "f8", ("x",))
            variable.valid_max = 1.0
            variable[:] = [0.5, value]
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["n"] = 1
            file.create_dataset("ragged", (2,), h5py.vlen_dtype("f8"))[1] = [1, value, 1]
        np.save(tmp_path / f"{name}.npy", np.array([("NaT", 1), (value, 1)], "M8[D],f8"))
    for suffix in (".nc", ".h5", ".npy"):
        finding = check(tmp_path, suffix)
        assert not finding.passed
        assert "at index [1]" in finding.text
    with (tmp_path / "out.npy").open("ab") as file:
        np.save(file, [1])
    assert "more data follows its first array" in check(tmp_path, ".npy").text


def with_comma(text):
    return text.translate(str.maketrans(".,", ",."))


NUMBER_FORMS = [
    repr,
    "{:.3f}".format,
    "{:,.2f}".format,
    "{:.0f}".format,
    lambda value: f"{value:.8E}".replace("E", "D"),
    lambda value: with_comma(f"{value:.3f}"),
    lambda value: with_comma(f"{value:,.2f}"),
    lambda value: with_comma(f"{value:.4e}"),
]
LABELS = ["A", "Well #B", "#3", "a, b", "a; b", 'say "x"', "two\nlines", "! c", "5 %", "1 # 2", ""]


def random_dialect(rng, width):
    """Return a suffix, and a function that writes a table in one randomly chosen way."""
    printed = rng.choice(NUMBER_FORMS)
    layout = rng.choice([",", ";", "\t", "spaces", "fixed", "log", "json"])
    names = [rng.choice(["x", "u", "T [K]"]) for _ in range(width)]
    above = rng.choice(["", "", "# run 7\n", "Results\n\n"])
    has_header = rng.random() < 0.6
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    ending = rng.choice(["\n", "\r\n"])

    def write(table):
        if layout == "json":
            return json.dumps({"rows": table}, indent=len(above) or None)
        rows = [[cell if isinstance(cell, str) else printed(cell) for cell in row] for row in table]
        rows = [names] * has_header + rows
        if len(layout) == 1:
            text = io.StringIO()
            csv.writer(text, delimiter=layout, quoting=quoting, lineterminator=ending).writerows(
                rows
            )
            return above + text.getvalue()
        form = {"spaces": "{} ", "fixed": "{:>12}", "log": "value = {}, "}[layout]
        cells = [[cell.replace("\n", "").lstrip("#!") for cell in row] for row in rows]
        return above + "".join("".join(map(form.format, row)) + ending for row in cells)

    return ".json" if layout == "json" else rng.choice([".csv", ".dat"][len(layout) > 1 :]), write


@pytest.mark.parametrize("seed", range(4))
def test_changing_any_one_value_beyond_the_tolerance_fails(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(150):
        width = rng.randint(1, 4)
        suffix, write = random_dialect(rng, width)
        labelled = rng.randrange(2 * width) if width > 1 else None
        table = [
            [
                rng.choice(LABELS)
                if column == labelled
                else rng.choice([-1, 1]) * rng.choice([0.75, 1.05, 7.0, 234.5, 1000.0, 1234567.25])
                for column in range(width)
            ]
            for _ in range(rng.randint(1, 4))
        ]
        expected = write(table)
        row = rng.choice(table)
        column = rng.choice([at for at in range(width) if at != labelled])
        old = row[column]
        row[column] = rng.choice([-old, old * 10, old * 1000, old + 1000, old + 1, 0.0, ""])
        actual = write(table)
        tolerances = rng.choice([{"relative": 1e-9}, {"absolute": 0.5}, {"ulp": 4}])
        if actual != expected:
            finding = texts(tmp_path, actual, expected, suffix, **tolerances)
            assert not finding.passed, (actual, expected, suffix, tolerances)
        same = texts(tmp_path, expected, expected, suffix, **tolerances)
        assert same.passed or "Nothing was compared" in same.text, (expected, suffix, same.text)
