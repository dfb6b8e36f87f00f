import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.history import History

from quire.context.access import LAST_LINE
from quire.context.need import rate_need
from quire.context.path_index import PathIndex
from quire.context.shell_access import shell_access
from quire.context.units import full_marker, short_marker
from quire.core.messages import AssistantMessage, Text, ToolCall, ToolMessage
from quire.ledger.entries import MessageEntry, ToolReturned


@pytest.fixture
def h():
    history = History()
    history.user()
    return history


class TestMarkers:
    def test_fields_come_in_their_order_on_one_line(self, h):
        ref = h.call("read", 'say "hi"\n  there\n' + "x" * 3900, path="src/a.c")
        assert full_marker(h.unit(ref), "stale_after_mutation", "r9") == (
            f"[evicted ref={ref} reason=stale_after_mutation by=r9 tool=read path=src/a.c "
            f'size=3 lines/3.8KB recall=context(scope="recall", ref="{ref}") '
            f'preview="say \\"hi\\" there {"x" * 105}"]'
        )

    @pytest.mark.parametrize(
        ("reason", "shown"), [("age_horizon", ""), ("operator", " reason=operator")]
    )
    def test_a_short_one_gives_any_reason_but_age(self, h, reason, shown):
        ref = h.call("read", "x" * 3900, path="src/a.c")
        assert short_marker(h.unit(ref), reason, "r9") == f"[evicted ref={ref}{shown} size=3.8KB]"

    def test_a_resolved_failure_keeps_its_first_line(self, h):
        ref = h.call("bash", "a.c:3: error\nmore", outcome="error", command="make")
        assert full_marker(h.unit(ref), "failure_resolved", None).endswith(
            ' first_line="a.c:3: error"]'
        )

    def test_an_offloaded_result_keeps_its_pointer_and_no_preview(self, h):
        ref = h.call("grep", "hit", seen={"offloadPath": "/b/1.txt"}, pattern="x")
        assert full_marker(h.unit(ref), "age_horizon", None) == (
            f"[evicted ref={ref} reason=age_horizon tool=grep size=1 lines/3B offload=/b/1.txt "
            f'recall=context(scope="recall", ref="{ref}")]'
        )


class TestStructural:
    def test_the_rungs_fire_in_order_and_newest_first(self, h):
        thought = h.think()
        listing = h.call("find", "./" * 500 + "a\nb", pattern="*")
        failure = h.call("bash", outcome="error", command="make")
        older, newer = h.call("read", path="b", limit=5), h.call("read", path="./b", limit=9)
        stale = h.call("read", path="a")
        fixed, whole, edit = (
            h.call("bash", command="make"),
            h.call("read", path="b"),
            h.edit("/p/a"),
        )
        h.call("read", path="a")
        h.user(times=6)
        assert list(h.select("structural-v1").items()) == [
            (stale, ("stale_after_mutation", edit)),
            (newer, ("superseded_read", whole)),
            (older, ("superseded_read", newer)),
            (failure, ("failure_resolved", fixed)),
            (listing, ("listing_consumed", None)),
            (thought, ("thinking_turn_closed", None)),
        ]

    @pytest.mark.parametrize(
        ("first", "later", "covered"),
        [
            ({"offset": 5, "limit": 5}, {"offset": 5, "limit": 5}, True),
            ({"offset": 5, "limit": 5}, {"offset": 6, "limit": 50}, False),
            ({"tail": 5}, {}, True),
            ({"tail": 5}, {"tail": 5}, False),
            ({}, {"seen": {"truncated": True, "shownCount": 90}}, False),
            ({}, {"outcome": "error"}, False),
        ],
    )
    def test_which_reads_cover_which(self, h, first, later, covered):
        ref = h.call("read", path="a", **first)
        h.call("read", path="a", **later)
        h.user(times=6)
        assert (ref in h.select("structural-v1")) == covered

    def test_one_unread_path_keeps_a_listing(self, h):
        h.call("grep", f"a:1: {'x' * 900}\nb:2: y", pattern="x")
        h.call("read", path="a")
        h.user(times=6)
        assert not h.select("structural-v1")

    def test_a_failed_read_is_resolved_by_any_route_to_the_file(self, h):
        ref = h.call("read", outcome="error", path="a", offset=999)
        by = h.call("grep", "1", path="a", pattern="x")
        h.user(times=6)
        assert h.select("structural-v1") == {ref: ("failure_resolved", by)}

    def test_age_stops_at_the_target(self, h):
        refs = [h.call("read", path=name, tokens=1000) for name in "abcdefgh"]
        h.user(times=6)
        assert list(h.select("structural-v1", 10_000)) == refs[:-4:-1]

    def test_what_is_protected(self, h):
        h.user("words " * 900)
        h.call("read", path="small", tokens=199)
        h.call("bash", outcome="blocked", command="rm x")
        h.call("bash", outcome="error", command="make")
        h.call("poll", outcome="error")
        h.call("poll", "resolved, but not indexed")
        h.edit("small", outcome="error")
        free = h.call("read", path="a", tokens=200)
        h.user()
        h.call("read", path="recent")
        h.user(times=5)
        h.call("write", path="in flight")
        assert list(h.select("structural-v1", 2_000)) == [free]
        assert not h.select("structural-v1", 2_000, protect_last_turns=8)

    def test_it_does_not_see_the_shell(self, h):
        h.call("read", path="a")
        h.call("bash", "", command="sed -i s/x/y/ a")
        h.user(times=6)
        assert not h.select("structural-v1")


def test_age_horizon_takes_all_that_is_old_whatever_the_pressure(h):
    thought, failure = h.think("tiny"), h.call("bash", outcome="error", command="make")
    h.call("read", path="small", tokens=50)
    h.user(times=6)
    h.call("read", path="recent")
    assert list(h.select("age-horizon")) == [failure, thought]


class TestAdaptive:
    def fill(self, h, count=22):
        return [h.call("bash", command=f"./step {n}", tokens=1000) for n in range(count)]

    def test_it_evicts_deeply_inside_a_turn_but_not_the_newest_steps(self, h):
        refs = self.fill(h, 25)
        assert set(refs[:-6]) <= set(h.select("adaptive-v1", 32_000)) <= set(refs[:-2])

    def test_the_file_being_edited_stays_until_the_work_moves_on(self, h):
        self.fill(h, 20)
        working = h.call("bash", command="cat a.f90", tokens=2000)
        h.edit("a.f90")
        self.fill(h, 3)
        assert working not in h.select("adaptive-v1", 32_000)
        h.edit("b.f90")
        for name in "cdefghijklmnopqr":
            h.call("read", path=name, tokens=1000)
        assert h.select("adaptive-v1", 32_000)[working][0] == "stale_after_mutation"

    @pytest.mark.parametrize("is_first", [True, False])
    def test_a_file_still_to_be_edited_outlasts_finished_ones(self, h, is_first):
        waiting = [h.call("read", path="e", tokens=2000) for _ in range(is_first)]
        for name in "abcd":
            finished = h.call("read", path=name, tokens=2000)
            h.edit(name)
        waiting = waiting or [h.call("read", path="e", tokens=2000)]
        h.edit("z")
        self.fill(h, 3)
        chosen = h.select("adaptive-v1", 16_000)
        assert finished in chosen
        assert waiting[0] not in chosen

    def test_a_named_file_is_needed_more_and_one_outside_the_project_less(self, h):
        h.user("Mend named.c.")
        refs = [h.call("read", path=p) for p in ("named.c", "other.c", "/usr/include/math.h")]
        for _ in range(3):
            h.call("bash", command="make", tokens=3000)
        state = h.situation()
        need = rate_need(state, PathIndex(state.units, deep=True))
        named, other, outside = (need[h.unit(ref)] for ref in refs)
        assert named > other > outside

    def test_it_keeps_the_reads_that_the_allowance_covers(self, h):
        refs = [h.call("read", path=f"f{n}", tokens=1000) for n in range(25)]
        chosen = h.select("adaptive-v1", 32_000)
        assert refs[0] in chosen
        assert chosen.keys().isdisjoint(refs[-5:])

    def test_the_results_of_one_step_are_of_one_age(self, h):
        calls = [ToolCall(name, "read", {"path": f"{name}.c"}) for name in "xyz"]
        h.add(MessageEntry(AssistantMessage(tuple(calls), "toolUse")))
        results = (ToolMessage((Text(call.id * 20_000),), call.id, "read") for call in calls)
        refs = [h.add(ToolReturned(result, "ok")) for result in results]
        self.fill(h, 1)
        state = h.situation()
        need = rate_need(state, PathIndex(state.units, deep=True))
        assert len({need[h.unit(ref)] for ref in refs}) == 1

    @pytest.mark.parametrize(("command", "stays"), [("cat a.c", True), ("./report", False)])
    def test_only_what_is_much_needed_is_worth_passing_the_allowance(self, h, command, stays):
        self.fill(h, 8)
        h.view.recomputed = h.view.added
        ref = h.call("bash", command=command, tokens=2400)
        for name, tokens in (("a", 2400), ("b", 100), ("c", 100)):
            h.call("bash", command=f"./{name}", tokens=tokens)
        assert (ref not in h.select("adaptive-v1", 16_000)) == stays

    def test_one_early_result_is_not_worth_recomputing_a_long_history(self, h):
        early = h.call("read", path="a", tokens=400)
        h.user("words " * 8000)
        refs = self.fill(h, 13)
        chosen = h.select("adaptive-v1", 32_000)
        assert (early in chosen, refs[0] in chosen) == (False, True)

    def test_it_leaves_a_history_of_words_to_a_summary(self, h):
        h.call("read", path="a", tokens=400)
        h.user("words " * 17_000)
        self.fill(h, 1)
        assert not h.select("adaptive-v1", 32_000)

    def test_what_is_protected(self, h):
        closed = h.think()
        h.user()
        open_thought = h.think()
        old_failure = h.call("bash", outcome="error", command="make a")
        self.fill(h, 21)
        failure = h.call("bash", outcome="error", command="make b")
        self.fill(h, 3)
        chosen = h.select("adaptive-v1", 32_000)
        assert old_failure in chosen
        assert chosen.get(closed, ("thinking_turn_closed",))[0] == "thinking_turn_closed"
        assert chosen.keys().isdisjoint({open_thought, failure})


class TestFingerprints:
    def reason(self, h, ref):
        found = PathIndex(h.view.units, deep=True).first_reason(h.unit(ref))
        return found and (found[0], found[1].ref)

    def test_a_change_by_any_route_makes_a_read_stale(self, h):
        ref = h.call("read", path="a", limit=9, hashes={"/p/a": "1"})
        by = h.call("read", path="a", offset=50, hashes={"/p/a": "2"})
        assert self.reason(h, ref) == ("stale_after_mutation", by)

    def test_a_change_that_was_undone_does_not(self, h):
        ref = h.call("read", path="a", hashes={"/p/a": "1"})
        h.edit("a", hashes={"/p/a": "2"})
        h.edit("a", hashes={"/p/a": "1"})
        assert self.reason(h, ref) is None

    def test_the_same_output_again_supersedes_the_first(self, h):
        ref, by = (h.call("bash", "same\n" * 300, command=c) for c in ("./a", "./b"))
        assert self.reason(h, ref) == ("superseded_read", by)

    def test_a_read_does_not_supersede_output_that_holds_more(self, h):
        ref = h.call("bash", command="cat a && make")
        h.call("read", path="a")
        assert self.reason(h, ref) is None


WHOLE = (1, LAST_LINE)


@pytest.mark.parametrize(
    ("command", "views", "writes"),
    [
        ("cat a 'b c'", {"a": WHOLE, "b c": WHOLE}, []),
        ("sed -n '5,20p' a", {"a": (5, 20)}, []),
        ("sed -n -e '5,$p' a 2>/dev/null", {"a": (5, LAST_LINE)}, []),
        (
            "head -n 30 a; head -7 b; head c; head -c 9 d",
            {"a": (1, 30), "b": (1, 7), "c": (1, 10), "d": None},
            [],
        ),
        ("nl -ba a | sed -n '10,50p' | head -5", {"a": (10, 14)}, []),
        ("cat a | grep x", {"a": None}, []),
        ("tail -n 5 a && rg -n -g '*.c' x b", {"a": None, "b": None}, []),
        ("cd src && cat ../a < b", {"a": WHOLE, "src/b": WHOLE}, []),
        ("sed -i 's/x/y/' a b", {}, ["a", "b"]),
        ("sed -i '' -e 's/x/y/' a", {}, ["a"]),
        ("sed -i.bak -e 1d -e 2d a; perl -pi -e 's/x/y/' b", {}, ["a", "b"]),
        ("cat a > b; echo x >> c; make 2> d | tee e", {}, ["b", "c", "d", "e"]),
        ("cat <<'EOF' > a\ncat b\nEOF", {}, ["a"]),
        ("cat > a <<EOF && cat b\nx\nEOF", {"b": WHOLE}, ["a"]),
        ("cp a b && mv c d && rm -f e", {}, ["b", "c", "d", "e"]),
        ("apply_patch <<'P'\n*** Update File: /p/a\n@@\n-x\nP", {}, ["a"]),
        ("git apply <<'P'\n--- a/a\n+++ b/a\n@@\nP", {}, ["a"]),
        ("cat $FILE *.c $(cat a); echo 'cat b > c'", {}, []),
    ],
)
def test_what_a_shell_command_touches(command, views, writes):
    access = shell_access(command, "/p")
    assert {view.path.removeprefix("/p/"): view.lines for view in access.views} == views
    assert [path.removeprefix("/p/") for path in access.writes] == writes


@given(
    st.lists(
        st.sampled_from(
            [*"|&;<>()'\"$`\n\\", " ", "cat ", "sed ", "-i ", "-e", "<<E\n", "a", "cd "]
        )
    )
)
def test_any_command_can_be_examined(pieces):
    assert all(path.startswith("/") for path in shell_access("".join(pieces), "/p").paths)


def test_a_deeply_nested_command_is_not_understood():
    assert not shell_access("( " * 5000 + "cat a" + " )" * 5000, "/p").views
