import pytest


@pytest.mark.parametrize(
    ("real", "given", "told"),
    [
        ("9.41\u202fAM.txt", "9.41 AM.txt", "U+0020 SPACE and that has U+202F NARROW NO-BREAK"),
        ("cafe\u0301/a", "caf\xe9/a", r'which in JSON is "cafe\u0301/a"'),
        ("5\xb5m", "5\u03bcm", "that has U+00B5 MICRO SIGN"),
        ("case", "\u0441ase", "yours has U+0441 CYRILLIC SMALL LETTER ES"),
        ("a\u200b.c", "a.c", "yours has nothing and that has U+200B ZERO WIDTH SPACE"),
        ("run.sh\r", "run.sh", "that has U+000D"),
        ("1\u20132", "1-2", "that has U+2013 EN DASH"),
    ],
)
async def test_the_difference_is_spelled_out_and_no_twin_is_made(rig, real, given, told):
    rig.put({real: "x"})
    if (rig.project / given).exists():
        pytest.skip("this file system takes them for one name")
    assert told in await rig.use("read", path=given)
    assert told in await rig.use("write", path=given, content="y")
    assert not (rig.project / given).exists()


async def test_letter_case(rig):
    rig.put({"Src/a.F90": "x"})
    if (rig.project / "src").exists():
        pytest.skip("this file system ignores case")
    patch = "*** Begin Patch\n*** Delete File: src/a.f90\n*** End Patch"
    for tool, arguments in {
        "ls": {"path": "src"},
        "find": {"path": "src", "pattern": "*"},
        "grep": {"path": "src", "pattern": "x"},
        "edit": {"path": "src/a.f90", "edits": [{"oldText": "x", "newText": "y"}]},
        "apply_patch": {"patch": patch},
    }.items():
        assert "They differ in letter case" in await rig.use(tool, **arguments)
    told = await rig.use("write", path="Src/a.f90", content="")
    assert told == "Created Src/a.f90 (0 lines). Its name differs only in case from Src/a.F90."


async def test_a_glob_matches_what_looks_the_same(rig):
    rig.put({"cafe\u0301.c": "", "x\xb2.c": ""})
    assert await rig.use("find", pattern="{caf\xe9,x2}.*") == "cafe\u0301.c"


async def test_a_secret_is_not_suggested(rig):
    rig.put({"id_rsa": "x"})
    assert "id_rsa" not in await rig.use("read", path="id_rs\u0430")
