import math
import os
import pickle

import numpy as np
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from quire.workspace import data
from quire.workspace.data import statistics
from quire.workspace.data.classic_netcdf import missing_bytes


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


async def test_an_archive_of_arrays(rig):
    arrays = {
        "u": np.array([[1, np.nan, -np.inf, 4]] * 5, ">f4"),
        "dt": np.float64(0.25),
        "z": np.full(20, 3 + 4j),
        "rows": np.array([(1, "ab"), (3, "c")], [("n", "i2"), ("tag", "U2")]),
        "none": np.zeros((0, 2)),
        "trap": np.array([Trap(str(rig.root / "ran"))]),
    }
    np.savez_compressed(rig.project / "a.npz", **arrays)
    assert (await rig.use("read", path="a.npz")).splitlines() == [
        "u: float32 (5, 4)",
        "  min 1.0, max 4.0, mean 2.5, 5 NaN, 5 infinite",
        "dt: float64 scalar",
        "  value 0.25",
        "z: complex128 (20)",
        "  magnitude min 5.0, max 5.0, mean 5, 0 NaN",
        "rows: [('n', '<i2'), ('tag', '<U2')] (2)",
        "  n: min 1, max 3, mean 2; values [1, 3]",
        "  tag: [ab, c]",
        "none: float64 (0, 2)",
        "trap: object (1), pickled, and so not loaded",
    ]
    assert not (rig.root / "ran").exists()
    pickle.loads(pickle.dumps(arrays["trap"]))
    assert (rig.root / "ran").exists()


async def test_a_terabyte_is_sampled_up_to_its_end(rig):
    with (rig.project / "u.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**37,)}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(2**40 - 8, os.SEEK_CUR)
        file.write(np.float64("nan").tobytes())
    told = await rig.use("read", path="u.npy")
    assert "1 NaN (from a sample of " in told
    assert told.endswith(" of 137,438,953,472 values)\n")


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
async def test_netcdf_is_unpacked_and_its_fill_values_are_counted(rig, form):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(rig.project / "t.nc", "w", format=form) as file:
        file.createDimension("x", 400)
        packed = file.createVariable("T", "i2", ("x",), fill_value=-1)
        packed.setncatts({"units": "K", "scale_factor": 0.5, "add_offset": 200.0})
        packed[:2] = [270, 280]
        file.createVariable("p", "f4", ("x",))[:3] = [1, 2, np.nan]
    told = await rig.use("read", path="t.nc")
    assert "T: int16 (x=400)\n  unpacked min 270, max 280, mean 275, 398 missing\n" in told
    assert "  units = K\n" in told
    assert "p: float32 (x=400)\n  min 1.0, max 2.0, mean 1.5, 1 NaN, 397 missing\n" in told
    rig.put({"t.nc": rig.bytes("t.nc")[:-4]})
    told = await rig.use("read", path="t.nc")
    assert "cut short" in told or "may be damaged" in told
    assert "mean" not in told


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("in_records", [[], ["i2"], ["i1", "i2", "f8"]])
@pytest.mark.parametrize("records", [1, 4])
def test_one_lost_byte_of_classic_netcdf_is_noticed(tmp_path, form, in_records, records):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(path := tmp_path / "t.nc", "w", format=form) as file:
        file.setncatts({"title": "µ" * 7, "steps": np.arange(3, dtype="i2")})
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("dt", "f8")[...] = 0.5
        file.createVariable("x", "f4", ("x",)).units = "m"
        for number, kind in enumerate(in_records):
            file.createVariable(f"u{number}", kind, ("time", "x"))[:] = np.ones((records, 3))
    assert missing_bytes(path) == 0
    path.write_bytes(path.read_bytes()[:-1])
    assert missing_bytes(path) == 1


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
async def test_values_outside_the_valid_range_are_counted_apart(rig, form):
    netcdf = pytest.importorskip("netCDF4")
    variables = {
        "T": ("f4", {"valid_range": [0.1, 400.0]}, [-9999, 0.1, 299.9, 1e20]),
        "n": ("i2", {"valid_min": 0, "scale_factor": 0.5}, [-1, 2, 4, 6]),
        "b": ("i1", {"valid_max": np.int8(-56), "_Unsigned": "true"}, [0, 100, -56, -55]),
    }
    with netcdf.Dataset(rig.project / "t.nc", "w", format=form) as file:
        file.createDimension("x", 4)
        for name, (kind, attributes, values) in variables.items():
            (variable := file.createVariable(name, kind, ("x",)))[:] = values
            variable.setncatts(attributes)
    told = await rig.use("read", path="t.nc")
    assert "min 0.1, max 299.9, mean 150, 0 NaN, 2 outside the valid range" in told
    assert "unpacked min 1, max 3, mean 2, 1 outside the valid range" in told
    assert "min 0, max 200, mean 100, 1 outside the valid range" in told


async def test_hdf5_opens_no_other_file(rig):
    """The other file is a pipe, so opening it would block."""
    h5py = pytest.importorskip("h5py")
    other = str(rig.project / ".env")
    with h5py.File(rig.project / "a.mat", "w", userblock_size=512) as file:
        file["g/u"] = [1, 2]
        file["g/loop"] = file["g"]
        file["soft"] = h5py.SoftLink("/out/x")
        file["out"] = h5py.ExternalLink(other, "/")
        file.create_dataset("raw", (8,), "S1", external=[(other, 0, 8)])
        layout = h5py.VirtualLayout((8,), "i1")
        layout[:] = h5py.VirtualSource(other, "x", (8,))
        file.create_virtual_dataset("view", layout)
    os.mkfifo(other)
    assert (await rig.use("read", path="a.mat")).splitlines() == [
        "HDF5",
        "g: group",
        "g/loop: another name for a group above",
        "g/u: int64 (2)",
        "  min 1, max 2, mean 1.5; values [1, 2]",
        f"out: a link to / in {other}, not followed",
        f"raw: |S1 (8), kept in {other}, not read",
        "soft: a link to /out/x",
        f"view: int8 (8), virtual, from {other}, not read",
    ]
    told = await rig.use("read", path="a.mat", variable="/g", offset=2, limit=1)
    assert told.startswith("g/loop: another name for a group above\n[read: 1/2+ lines")


async def test_a_pdf_is_read_by_page(rig):
    writer = pypdf.PdfWriter()
    font = {NameObject("/Subtype"): NameObject("/Type1")}
    fonts = DictionaryObject({NameObject("/F"): DictionaryObject(font)})
    for word in (b"one", b"", b"three"):
        page = writer.add_blank_page(99, 99)
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        content = ContentStream(None, writer)
        content.set_data(b"BT /F 9 Tf (%b) Tj ET" % word)
        page.replace_contents(content)
    writer.write(rig.project / "a.pdf")
    lines = (await rig.use("read", path="a.pdf", pages="2-")).splitlines()
    assert (lines[0], lines[1][:9]) == ("# page 2 of 3", "[No text.")
    assert lines[2:] == ["# page 3 of 3", "three"]
    assert "has 3 pages, and not `4`" in await rig.use("read", path="a.pdf", pages=4)


@pytest.mark.parametrize(
    ("module", "told"),
    [
        ("raise ImportError(name='h5py')", "needs h5py, which is not installed. Install Quire's"),
        ("import os; os.abort()", "The reader crashed"),
        ("import time; time.sleep(999)", "Reading took over"),
    ],
)
async def test_a_library_that_is_missing_crashes_or_hangs(rig, monkeypatch, module, told):
    rig.put({"lib/h5py.py": module, "a.h5": b"\x89HDF\r\n\x1a\n"})
    monkeypatch.setenv("PYTHONPATH", str(rig.project / "lib"), prepend=os.pathsep)
    monkeypatch.setattr(data, "SECONDS", 0.2 if "sleep" in module else 30)
    assert told in await rig.use("read", path="a.h5")


@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 9)), min_size=1, max_size=3))
def test_blocks_cover_a_small_array_once(axes):
    shape, chunks = zip(*axes, strict=True)
    counts = np.zeros(shape)

    def read(slab):
        counts[slab] += 1
        return counts[slab]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "BLOCK_BYTES", 100)
        array = statistics.StoredArray(shape, counts.dtype, read, chunks)
        (line,) = statistics.summarise(array, {}, math.inf)
    assert (counts == 1).all()
    assert "sample" not in line
