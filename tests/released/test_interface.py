"""The interface differs from each release's by exactly the breaks that the changelog lists.

A break is a row of a table there that begins with three cells of code: what, was and now.
"""

import json
import re

from tests.examples import ROOT
from tests.released import interface

_ROW = re.compile(r"^\| `([^`]+)` \| `([^`]+)` \| `([^`]+)` \| \S", re.MULTILINE)


def breaks(released, now):
    """Yields (what, was, now) for each difference that a program could notice."""
    for name, old in released.items():
        if name not in now:
            yield name, "present", "removed"
        elif " " in name:
            yield from breaks_of_flag(name, old, now[name])
        elif old is not None:
            yield from breaks_of_call(name, old, now[name] or [])
    commands = {name.split()[0] for name in released if " " in name}
    for name in now.keys() - released.keys():
        if " " in name and name.split()[0] in commands and now[name][0] == interface.REQUIRED:
            yield name, "absent", interface.REQUIRED


def breaks_of_flag(name, old, new):
    if old[0] != new[0]:
        yield name, old[0], new[0]
    if new[1] is not None:
        for choice in set(old[1] or ["any"]) - set(new[1]):
            yield f"{name} {choice}", "present", "removed"


def breaks_of_call(name, old, new):
    was, now = ({key: (at, *rest) for at, (key, *rest) in enumerate(each)} for each in (old, new))
    for key, (place, kind, default) in was.items():
        what = f"{name}({key})"
        if key not in now:
            yield what, default, "removed"
            continue
        new_place, new_kind, new_default = now[key]
        if default not in (new_default, interface.REQUIRED):
            yield what, default, new_default
        if new_kind != kind:
            yield what, kind, new_kind
        elif kind.startswith("POSITIONAL") and new_place != place:
            yield what, f"position {place}", f"position {new_place}"
    for key in now.keys() - was.keys():
        if now[key][2] == interface.REQUIRED and not now[key][1].startswith("VAR"):
            yield f"{name}({key})", "absent", interface.REQUIRED


def test_the_breaks_are_those_of_the_changelog():
    now = interface.signatures() | interface.flags()
    releases = sorted((ROOT / "tests/fixtures").glob("release-*.json"))
    found = {each for path in releases for each in breaks(json.loads(path.read_text()), now)}
    assert found == set(_ROW.findall((ROOT / "CHANGELOG.md").read_text()))


def test_each_kind_of_break_is_seen_and_additions_are_not():
    def call(*parameters):
        return [[key, "POSITIONAL_OR_KEYWORD", default] for key, default in parameters]

    old = {"f": call(("a", "1"), ("b", "2"), ("c", "3")), "g": None, "x --y": ["1", ["p", "q"]]}
    more = {"f": old["f"] + call(("d", "4")), "x --y": ["1", ["p", "q", "r"]], "x --z": ["0", None]}
    assert not list(breaks(old, old | more))
    assert not list(breaks({"f": call(("a", interface.REQUIRED))}, {"f": call(("a", "None"))}))
    new = {"f": call(("a", "0"), ("c", "3"), ("d", interface.REQUIRED)), "x --y": ["2", ["p"]]}
    assert set(breaks(old, new | {"x --z": [interface.REQUIRED, None]})) == {
        ("f(a)", "1", "0"),
        ("f(b)", "2", "removed"),
        ("f(c)", "position 2", "position 1"),
        ("f(d)", "absent", interface.REQUIRED),
        ("g", "present", "removed"),
        ("x --y", "1", "2"),
        ("x --y q", "present", "removed"),
        ("x --z", "absent", interface.REQUIRED),
    }
