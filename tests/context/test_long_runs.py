"""Long live sessions in a small window."""

from quire.testing import ScriptedModel, call, say

WINDOW = 16_000


async def test_sixty_files_are_written_and_edited_with_no_summary(rig):
    rows = "".join(f"cell {n:3} has density 1.0\n" for n in range(120))
    script = []
    for name in (f"mesh{n}.txt" for n in range(60)):
        script.append(call("write", path=name, content=f"draft\n{rows}"))
        script.append(call("edit", path=name, edits=[{"oldText": "draft", "newText": "final"}]))
    model = ScriptedModel(*script, say("Done."), window=WINDOW)
    outcome = await rig.run(model)
    assert not rig.entries("compactionSummary")
    assert (outcome.status, len(model.requests)) == ("completed", 121)
    assert rig.entries("contextEviction")
    assert [path.read_text() for path in rig.project.glob("mesh*")] == [f"final\n{rows}"] * 60
