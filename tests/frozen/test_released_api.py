"""Code and scripts that were written for the release go on working: the public API may only grow."""

import copy
import json

import pytest

from tests.frozen import api

RELEASED = json.loads(api.RECORD.read_text())
RESTORE, EXPORT = "dist_ckpt.Checkpointer.restore", "dist-ckpt export"


def test_the_python_api_has_only_grown():
    assert api.breaks(RELEASED["python"], api.describe_python()) == []


def test_the_commands_have_only_grown():
    assert api.breaks(RELEASED["commands"], api.describe_commands()) == []


def test_exit_codes_and_environment_variables_are_as_released(tmp_path):
    assert api.breaks(RELEASED["behaviour"], api.describe_behaviour(tmp_path)) == []


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, None),
        (lambda a, b=1, new=0, *, c=2, newer=0, d=3, **options: 0, None),
        (lambda a, b=1, *, c=2: 0, "d is gone"),
        (lambda renamed, b=1, *, c=2, d=3: 0, "a is gone"),
        (lambda a, new=0, b=1, *, c=2, d=3: 0, "b has another position"),
        (lambda a, b=1, *, d=3, c=2: 0, "another order"),
        (lambda a, b=1.0, *, c=2, d=3: 0, "the default of b was 1"),
        (lambda a, b, *, c=2, d=3: 0, "the default of b was 1"),
        (lambda a, *, b=1, c=2, d=3: 0, "the kind of b"),
        (lambda a, b=1, *, c=2, d=3, new: 0, "new is new and required"),
    ],
)
def test_the_comparison_of_signatures(function, problem):
    old, new = ({"arguments": {"f": api.describe_arguments(f)}} for f in (lambda a, b=1, *, c=2, d=3: 0, function))
    found = api.breaks(old, new)
    assert problem in found[0] if problem else found == []


def flag(arguments, name):
    return next(one for one in arguments[EXPORT] if one["name"] == name)


@pytest.mark.parametrize(
    ("part", "section", "change", "is_break"),
    [
        ("python", "names", lambda names: names.update({"dist_ckpt.new": "function"}), False),
        ("python", "names", lambda names: names.pop(RESTORE), True),
        ("python", "names", lambda names: names.update({"dist_ckpt.ElasticDataLoader.epoch": "function"}), True),
        ("python", "fields", lambda fields: fields["dist_ckpt.Event"].append("new"), False),
        ("python", "fields", lambda fields: fields["dist_ckpt.Event"].insert(1, "new"), True),
        ("python", "bases", lambda bases: bases["dist_ckpt.StorageError"].append("builtins.OSError"), False),
        ("python", "bases", lambda bases: bases["dist_ckpt.UsageError"].remove("builtins.ValueError"), True),
        ("commands", "arguments", lambda found: found[EXPORT].append({"name": "--new", "default": "False"}), False),
        ("commands", "arguments", lambda found: flag(found, "--format")["choices"].append("new"), False),
        ("commands", "arguments", lambda found: flag(found, "--format")["choices"].pop(), True),
        ("commands", "arguments", lambda found: flag(found, "--step").update(default="'best'"), True),
        ("commands", "arguments", lambda found: found[EXPORT].remove(flag(found, "--json")), True),
        ("commands", "arguments", lambda found: found.pop(EXPORT), True),
        ("behaviour", "exit_codes", lambda codes: codes.update(Preempted=1), True),
        ("behaviour", "environment", lambda variables: variables.pop("DIST_CKPT_RUN"), True),
    ],
)
def test_the_comparison_of_records(part, section, change, is_break):
    changed = copy.deepcopy(RELEASED[part])
    change(changed[section])
    assert bool(api.breaks(RELEASED[part], changed)) == is_break
