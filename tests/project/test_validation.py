import math
import os
import subprocess
import sys
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.core.errors import UsageError
from quire.core.records import to_json
from quire.project.validation import comparison
from quire.project.validation.cells import parse_cells
from quire.project.validation.contract import Tolerances, find_contract, load_contract
from quire.project.validation.outputs import compare_outputs
from quire.project.validation.tables import parse_rows
from quire.project.validation.tolerances import ulp_distance

NAN, INF = math.nan, math.inf


def load(rig, text):
    rig.put({"validation.yaml": text})
    return load_contract(rig.project / "validation.yaml")


def check(rig, path, hidden=lambda _: False, **keys):
    contract = load(rig, to_json({"artifacts": [{"path": path, **keys}]}))
    (finding,) = compare_outputs(contract, rig.project, hidden)
    assert finding.path == path
    return finding


def arrays(rig, actual, expected, allow_nan=False, **tolerances):
    np.save(rig.project / "out.npy", actual)
    np.save(rig.project / "ref.npy", expected)
    keys = {"allow_nan": allow_nan, "numerical_tolerances": tolerances}
    return check(rig, "out.npy", reference="ref.npy", **keys)


def tables(rig, actual, expected, **keys):
    rig.put({"out.dat": actual, "ref.dat": expected})
    return check(rig, "out.dat", reference="ref.dat", **keys)


def failure(finding):
    assert not finding.passed, finding.text
    return finding.text


def hdf5(rig, name, datasets):
    with h5py.File(rig.project / name, "w") as file:
        file.update(datasets)


def netcdf(rig, name, values, fill=-999.0, kind="NETCDF4"):
    with netCDF4.Dataset(rig.project / name, "w", format=kind) as file:
        file.setncatts({"Conventions": "CF-1.8", "dt": np.float32(0.1), "day": "2024-01-31"})
        file.createDimension("time", None)
        temperature = file.createVariable("temp", "f4", ("time",), fill_value=fill)
        temperature.units = "K"
        temperature[:] = np.ma.masked_invalid(values)
        file.createVariable("unwritten", "f8")


def test_the_contract_at_the_root_comes_before_the_one_in_the_quire_folder(rig):
    assert find_contract(rig.project) is None
    for name in (".quire/validation.yml", "validation.yml", "validation.yaml"):
        rig.put({name: ""})
        assert find_contract(rig.project) == rig.project / name


def test_a_contract_is_read_as_leniently_as_settings_are(rig):
    text = (
        "\ufeffRuntime: {kind: SLURM, walltime: 01:30:00}\r\nartifacts:\r\n"
        "  - path: a.nc\r\n    Numerical_Tolerances: {relative: 1e-8, absolute: 0}\r\n"
    )
    contract = load(rig, text)
    assert (contract.runtime.kind, contract.runtime.walltime) == ("slurm", "01:30:00")
    assert contract.artifacts[0].numerical_tolerances == Tolerances(1e-8, 0)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("artifacts: [{path: a, referense: b}]", "`artifacts[0].referense` is unknown. Did you"),
        ("artifacts: [{path: a, numerical_tolerances: {ulp: -1}}]", "numerical_tolerances.ulp`"),
        ("artifacts: [{path: a, numerical_tolerances: {relative: .nan}}]", ".relative`"),
        ("artifacts: [{path: a, numerical_tolerances: {absolute: .inf}}]", ".absolute`"),
        ("artifacts: [{format: npy}]", "missing required field `path`"),
        ("artifacts: [{path: a}, {path: b/../../c}]", "`artifacts[1].path` is `b/../../c`"),
        ("artifacts: [{path: /a}]", "stays inside"),
        ("validators: [' ']", "`validators[0]`"),
        ("version: 2", "Upgrade Quire"),
    ],
)
def test_a_faulty_contract_names_the_file_and_the_key(rig, text, told):
    with pytest.raises(UsageError, match=r"validation\.yaml") as caught:
        load(rig, text)
    assert told in str(caught.value)


def test_modules_are_quoted_and_a_failure_to_load_them_stops_the_validator(rig):
    assert load(rig, "{runtime: {kind: mpi}, validators: [a; b]}").commands == ["a; b"]
    contract = load(rig, "{runtime: {modules: [gcc/13, x; y]}, validators: [echo a; echo b]}")
    for status, shown in ((0, "load|gcc/13|x; y|a\nb\n"), (3, "load|gcc/13|x; y|")):
        module = f'module() {{ printf "%s|" "$@"; return {status}; }}; '
        command = ["bash", "-c", module + contract.commands[0]]
        ran = subprocess.run(command, capture_output=True, text=True)
        assert (ran.returncode, ran.stdout) == (status, shown)


@pytest.mark.parametrize(
    ("module", "heavy"), [("contract", "numpy"), ("outputs", "h5py"), ("outputs", "netCDF4")]
)
def test_heavy_libraries_are_not_imported_early(rig, module, heavy):
    code = f"import sys, quire.project.validation.{module}; print({heavy!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"


@pytest.mark.parametrize(
    ("actual", "expected", "tolerances", "passes"),
    [
        (1.0, math.nextafter(1, 2), {}, False),
        (-0.0, 0.0, {}, True),
        (1.5, 1.0, {"absolute": 0.5}, True),
        (2.0, 1.0, {"relative": 0.5}, False),
        (1.0, 2.0, {"relative": 0.5}, True),
        (1e-300, 0.0, {"relative": 0.5}, False),
        ([1e-9, 1001.0], [0.0, 1000.0], {"relative": 1e-2, "absolute": 1e-8}, True),
        (2.0, 1.0, {"relative": 0.6, "absolute": 0.6}, False),
        (5e-324, -5e-324, {"ulp": 2}, True),
        (5e-324, -5e-324, {"ulp": 1}, False),
        (1e308, -1e308, {"ulp": 10, "relative": 1}, False),
        (np.float32(0.1), 0.1, {}, False),
        (np.float32(0.1), 0.1, {"ulp": 0}, True),
        (np.finfo("f4").max, 1e300, {"ulp": 1}, False),
        (np.array([1.5], ">f8"), [math.nextafter(1.5, 2)], {"ulp": 1}, True),
        (2**53 + 1, 2**53, {}, False),
        (2**53 + 1, 2.0**53, {}, False),
        (2**62 + 1, 2**62, {"ulp": 0}, False),
        (np.uint64(2**63), 2**63 - 1, {"absolute": 1}, True),
        (np.uint8(1), np.uint8(2), {"absolute": 1}, True),
        (True, False, {}, False),
        (3 + 4j, 0j, {"absolute": 5}, True),
        (3 + 4j, 0j, {"absolute": 4.9}, False),
        (1 + 1j, 1, {"ulp": 4}, False),
        (np.complex64(0.1j), 0.1j, {"ulp": 0}, True),
    ],
)
def test_a_value_passes_within_any_one_tolerance(rig, actual, expected, tolerances, passes):
    finding = arrays(rig, actual, expected, **tolerances)
    assert finding.passed == passes
    assert ("out of tolerance" in finding.text) != passes


@given(st.data(), st.sampled_from([16, 32, 64]), st.integers(0, 20), st.sampled_from([-INF, INF]))
def test_ulp_distance_counts_the_steps_between_two_floats(data, width, steps, direction):
    value = data.draw(st.floats(width=width, allow_nan=False, allow_infinity=False))
    start = end = np.array([value], f"f{width // 8}")
    with np.errstate(over="ignore"):
        for _ in range(steps):
            end = np.nextafter(end, direction)
    distance = steps if np.isfinite(end) else INF
    assert ulp_distance(start, end) == ulp_distance(end, start) == distance
    assert ulp_distance(start.astype("f8"), end) == distance


@pytest.mark.parametrize("block", [1, 4, 7, 1000])
def test_the_worst_element_is_named_whatever_the_block_size(rig, monkeypatch, block):
    monkeypatch.setattr(comparison, "BLOCK_SIZE", block)
    expected = np.ones((2, 3, 5))
    expected[0, 0, 1] = 100
    actual = np.asfortranarray(expected)
    actual[0, 0, 1], actual[1, 1, 4], actual[1, 2, 0] = 120, 1.5, 1.25
    actual[0, 2, 3] = actual[1, 0, 0] = NAN
    actual[1, 2, 2] = -INF
    assert failure(arrays(rig, actual, expected, relative=0.1)).splitlines() == [
        "NaN in the output: 2, first at index [0, 2, 3].",
        "Inf in the output: 1, first at index [1, 2, 2].",
        "out of tolerance: 3 of 27, worst at index [1, 1, 4]: 1.5 where the reference has 1.0 "
        "(relative error 0.5 > 0.1).",
    ]


def test_nan_and_inf_pass_only_when_allowed_and_in_matching_places(rig):
    values = [1, NAN, INF]
    assert "NaN in the output: 1" in failure(arrays(rig, values, values))
    assert arrays(rig, values, values, allow_nan=True).passed
    assert "Inf in the output" in failure(arrays(rig, values, [1, NAN, -INF], allow_nan=True))
    assert "reference only: 2" in failure(arrays(rig, [1, 2, 3], values, allow_nan=True))


def test_shapes_are_never_broadcast(rig):
    told = failure(arrays(rig, np.ones((3, 1)), np.ones(3)))
    assert told == "shape mismatch: (3, 1) where the reference has (3,)."


def test_a_comparison_of_nothing_does_not_pass(rig):
    for values in ([], [NAN], ["a"]):
        assert "Nothing was compared" in failure(arrays(rig, values, values, allow_nan=True))
    assert "Nothing was compared" in failure(tables(rig, "x y\n# 1 2\n", "x y\n"))


def test_records_are_compared_field_by_field(rig):
    expected = np.zeros(2, [("id", "i8"), ("tag", "S2"), ("x", "f8", (3,))])
    actual = expected.copy()
    actual["x"][1, 2] = 1
    told = failure(arrays(rig, actual, expected))
    assert "`x`: out of tolerance: 1 of 6, worst at index [1, 2]" in told
    actual = expected.copy()
    actual["tag"][1] = "b"
    told = failure(arrays(rig, actual, expected))
    assert told == "`tag`: values that are not equal: 1, first at index [1]."


def test_a_large_array_is_compared_in_bounded_memory(rig):
    for name in ("out.npy", "ref.npy"):
        np.lib.format.open_memmap(rig.project / name, "w+", "f8", (2, 2_000_000)).flush()
    tracemalloc.start()
    finding = check(rig, "out.npy", reference="ref.npy")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert finding.text == "4000000 finite numbers equal to ref.npy."
    assert peak < 16_000_000


def test_without_a_reference_the_report_says_what_was_not_checked(rig):
    rig.put({"a.csv": "1,2\n", "b.csv": "1,nan\n", "plot.png": b"\0"})
    assert "no reference" in check(rig, "a.csv", expected_dimensions=[1, 2]).text
    assert "line 1, column 2" in failure(check(rig, "b.csv"))
    told = failure(check(rig, "a.csv", numerical_tolerances={"ulp": 0}))
    assert "tolerances were not checked" in told
    assert check(rig, "plot.png").text == "It exists. Its content was not checked."
    assert "binary" in failure(check(rig, "plot.png", reference="a.csv"))
    assert "`netcdf`?" in failure(check(rig, "a.csv", format="netcfd", reference="b.csv"))
    assert "Remove `variables`" in failure(check(rig, "a.csv", variables=["x"]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (" 1.0D+00  -.5d-1 2.E3 1.0Q0 +7", [1.0, -0.05, 2000.0, 1.0, 7]),
        ("1.0-100 0.25+101", [1e-100, 0.25e101]),
        ("1.0E+00-2.0E+00-3.0-100-100.5", [1.0, -2.0, -3e-100, -100.5]),
        ("1,,3, ", [1, "", 3]),
        ('step=3; "E": (1.5,-2.5)', ["step", 3, "E", 1.5, -2.5]),
        ("+Infinity -inf 0x1.8p+1 1e999", [INF, -INF, 3.0, "1e999"]),
        ("1_000 1.5.2 9007199254740993", ["1_000", "1.5.2", 2**53 + 1]),
        ("at 12:30:05 \u22121.5 -1.#INF 12.5-100", ["at", "12:30:05", -1.5, -INF, "12.5-100"]),
        ("Done! step #3 1.5", ["Done!", "step", "#3", 1.5]),
    ],
)
def test_cells_are_read_as_programs_print_them(line, expected):
    assert parse_cells(line) == expected


def fortran(value):
    mantissa, exponent = f"{value:.17E}".split("E")
    return mantissa + "D" * (len(exponent) < 4) + exponent


@given(
    st.lists(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), min_size=1),
    st.sampled_from([repr, fortran, float.hex, "{:26.17e}".format]),
    st.sampled_from([" ", "\t", ",", " , ", ";"]),
)
def test_a_printed_table_reads_back_exactly(table, printed, separator):
    lines = ["time energy\n", "\n", *(separator.join(map(printed, row)) + "\r\n" for row in table)]
    _, *rows = parse_rows(lines)
    assert [(row.line, row.cells) for row in rows] == list(enumerate(table, 3))


@given(st.text("0123456789+-.eEdDxp*naif, "))
def test_no_line_is_refused_and_no_cell_holds_a_separator(line):
    assert not any(set(str(cell)) & set(", ") for cell in parse_cells(line))


def test_tables_in_different_dialects_agree(rig):
    actual = "\ufeff T  U\r\n\r\n 0 1.0D+00\r\n 1 2.5-100 ! small\r\n"
    dimensions = {"rows": 2, "columns": 2}
    finding = tables(rig, actual, "# t,u\n0.0,1\n1.0,2.5e-100", expected_dimensions=dimensions)
    assert (finding.passed, finding.text) == (True, "4 finite numbers equal to ref.dat.")


@pytest.mark.parametrize(
    ("actual", "expected", "told"),
    [
        ("x y\n1 2\n\n3 4.5", "1 2\n3 4", "1 of 4, worst at line 4, column 2: 4.5 where the"),
        ("1 2", "1 2\n3 4", "shape mismatch: (1, 2) where the reference has (2, 2)."),
        ("1 2\n3", "1 2\n3 4", "line 2: 1 cell where the reference has 2"),
        ("1 *****", "1 *****", "too wide to print: 1, first at line 1, column 2"),
        ("1.5*****", "1.5 2.5", "too wide to print"),
        ("1 -nan\n2 NaN", "1 2\n2 3", "NaN in the output: 2, first at line 1, column 2"),
        ("1 F", "1 T", "`F` where the reference has `T`"),
        ("1.52.5\n1", "1.52.6\n1", "words that differ"),
        ("9007199254740993 0.5", "9007199254740992 0.5", "absolute error 1 > 0"),
        ("0x1p+9999", "1", "cannot be read as text"),
        pytest.param("1 " * 2**21, "1", "a line is over 4MB", id="long line"),
    ],
)
def test_a_fault_in_a_table_is_located(rig, monkeypatch, actual, expected, told):
    monkeypatch.setattr(comparison, "BLOCK_SIZE", 2)
    assert told in failure(tables(rig, actual, expected))


def test_hdf5_variables_are_matched_by_name(rig):
    shared = {"title": "run", "none": h5py.Empty("f8"), "lost": h5py.SoftLink("/nowhere"), "n": 3}
    hdf5(rig, "out.h5", shared | {"flow/u": [[1.0, 2.0]], "flow/pres": [1.0], "w": "text"})
    hdf5(rig, "ref.h5", shared | {"flow/u": [[1.0, 2.0]], "flow/press": [1.0], "w": 1.0})
    told = failure(check(rig, "out.h5", reference="ref.h5"))
    assert "`flow/press` is missing from the output. Did you mean `flow/pres`?" in told
    assert "`w`: values of type object" in told
    keys = {"variables": ["/flow/u", "n"], "expected_dimensions": {"flow/u": [1, 2]}}
    assert check(rig, "out.h5", reference="ref.h5", **keys).text.startswith("3 finite numbers eq")
    told = failure(check(rig, "out.h5", reference="ref.h5", variables=["flow/pres"]))
    assert "missing from the reference" in told
    assert "by name" in failure(check(rig, "out.h5", expected_dimensions=[1, 2]))


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_fill_values_must_be_in_the_same_places(rig, kind):
    netcdf(rig, "ref.nc", [1, NAN, 3], kind=kind)
    netcdf(rig, "out.nc", [1, NAN, 3], fill=NAN, kind=kind)
    assert check(rig, "out.nc", reference="ref.nc").text == "2 finite numbers equal to ref.nc."
    netcdf(rig, "out.nc", [1, 2, NAN], kind=kind)
    assert failure(check(rig, "out.nc", reference="ref.nc")).splitlines() == [
        "`temp`: masked in the output only: 1, first at index [2].",
        "`temp`: masked in the reference only: 1, first at index [1].",
    ]


def test_a_classic_netcdf_file_that_is_cut_short_fails_with_no_reference(rig):
    netcdf(rig, "out.nc", [1, 2, 3], kind="NETCDF3_CLASSIC")
    assert check(rig, "out.nc").passed
    rig.put({"out.nc": rig.bytes("out.nc")[:-4]})
    assert "cut short by 4B" in failure(check(rig, "out.nc"))


def test_netcdf_groups_packed_values_and_text(rig):
    for name, scale in (("out.nc", 0.5), ("ref.nc", 0.25)):
        with netCDF4.Dataset(rig.project / name, "w") as file:
            group = file.createGroup("sea")
            group.createDimension("x", 2)
            group.createVariable("label", str, ("x",))[0] = name
            depth = group.createVariable("depth", "i2", ("x",))
            depth.scale_factor = scale
            depth[:] = [1.5, 2]
    finding = check(rig, "out.nc", reference="ref.nc", expected_dimensions={"sea/x": 2})
    assert finding.passed
    assert finding.text.endswith("not in the reference: sea/label.")


def test_dimensions_and_attributes_are_checked(rig):
    netcdf(rig, "out.nc", [1, 2, 3])
    contract = load(
        rig,
        """artifacts:
        - path: out.nc
          expected_dimensions: {time: 3, temp: [3]}
          expected_attributes: {Conventions: CF-1.8, dt: 0.1, day: 2024-01-31, "temp:units": K}
        - path: out.nc
          expected_dimensions: {time: 4, tim: 3}
          expected_attributes: {"temp:units": C, conventions: CF-1.8}
        """,
    )
    right, wrong = compare_outputs(contract, rig.project, lambda _: False)
    assert right.passed, right.text
    assert failure(wrong).splitlines() == [
        "the attribute `temp:units` is `K`, and `C` is expected.",
        "the attribute `conventions` is missing. Did you mean `Conventions`?",
        "`time` is (3,), and (4,) is expected.",
        "there is no dimension or variable `tim`. Did you mean `time`?",
    ]


@pytest.mark.parametrize("form", ["hdf5", "netcdf"])
@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_data_kept_in_another_file_is_not_followed(rig, form, way):
    hdf5(rig, "other.h5", {"x": [7.0]})
    other = str(rig.project / "other.h5")
    with h5py.File(rig.project / "out.h5", "w") as file:
        if way == "link":
            file["g/x"] = h5py.ExternalLink(other, "/x")
        elif way == "storage":
            file.create_dataset("g/x", (1,), "f8", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((1,), "f8")
            layout[:] = h5py.VirtualSource(other, "x", (1,))
            file.create_virtual_dataset("g/x", layout)
    assert "`g/x` is kept in another file" in failure(check(rig, "out.h5", format=form))


def test_secret_files_and_outputs_outside_the_project_are_not_read(rig):
    rig.put({"secret": "1234", "a.txt": "1", "../outside": "1"})
    (rig.project / "link.txt").symlink_to("secret")
    (rig.project / "away.txt").symlink_to("../outside")
    for path, reference in (("link.txt", "a.txt"), ("a.txt", "link.txt")):
        finding = check(rig, path, lambda p: p == rig.project / "secret", reference=reference)
        assert failure(finding).endswith("is a secret file, so it was not read.")
    assert "outside the project" in failure(check(rig, "away.txt"))
    assert check(rig, "a.txt", reference="../outside").passed


def test_files_that_cannot_be_compared_fail_at_once(rig):
    rig.put({"empty.txt": "", "a.txt": "1"})
    os.mkfifo(rig.project / "pipe.txt")
    os.link(rig.project / "a.txt", rig.project / "same.txt")
    assert failure(check(rig, "none.txt")) == "The output does not exist."
    assert failure(check(rig, "empty.txt")) == "The output is empty."
    assert "Not a directory" in failure(check(rig, "a.txt/b"))
    assert "pipe.txt is not a regular file" in failure(check(rig, "a.txt", reference="pipe.txt"))
    assert "the output itself" in failure(check(rig, "a.txt", reference="same.txt"))


@pytest.mark.parametrize("name", ["ref.npy", "ref.h5", "ref.nc"])
def test_a_damaged_file_is_a_failed_finding_that_names_it(rig, name):
    np.save(rig.project / "ref.npy", np.ones(100))
    hdf5(rig, "ref.h5", {"x": np.ones(100)})
    netcdf(rig, "ref.nc", np.ones(100))
    for damaged in (rig.bytes(name)[:200], b"not what it seems"):
        rig.put({"bad": damaged})
        assert "The reference bad cannot be read" in failure(check(rig, name, reference="bad"))


def test_a_pickle_is_never_loaded(rig):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(rig.project / "loaded"),)

    assert "Python objects" in failure(arrays(rig, np.array([Marker()]), [1]))
    assert not (rig.project / "loaded").exists()


@pytest.mark.parametrize(("library", "name"), [("h5py", "a.h5"), ("netCDF4", "a.nc")])
def test_a_missing_library_names_the_extra(rig, monkeypatch, library, name):
    monkeypatch.setitem(sys.modules, library, None)
    rig.put({name: "data"})
    assert f"{library} is not installed. Install Quire's `science`" in failure(check(rig, name))
