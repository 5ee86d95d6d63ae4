"""Describes the public API as plain data, and finds what a later description has broken.

`freeze.py` runs `write_record` against the release, which gives `released_api.json`.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import typer

import dist_ckpt as package
from dist_ckpt.cli import build_app
from dist_ckpt.integrations import lightning
from tests.support.commands import dist_ckpt

HERE = Path(__file__).parent
RECORD = HERE / "released_api.json"
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__", "__class_getitem__")
POSITIONAL = ("positional_only", "positional_or_keyword", "argument", "repeated argument")

# Stands in for torchrun, which takes seconds to start. It notes its environment, and ends as it is told to.
FAKE_TORCHRUN = """
import json, os
with open(os.environ["FAKE_REPORT"], "w") as report:
    json.dump(dict(os.environ), report)
code = int(os.environ["FAKE_CODE"])
os.kill(os.getpid(), -code) if code < 0 else os._exit(code)
"""


def describe_python():
    found = {"names": {}, "bases": {}, "fields": {}, "arguments": {}}
    for module in (package, lightning):
        for name in module.__all__:
            _describe(f"{module.__name__}.{name}", getattr(module, name), found)
    # Attributes that only instances have.
    for instance in (package.ElasticDataLoader(range(4), 2), package.PerRank({}), package.Preempted(1)):
        for name in filter(_is_public, dir(instance)):
            if not hasattr(type(instance), name):
                found["names"][f"dist_ckpt.{type(instance).__name__}.{name}"] = "attribute"
    return found


def _is_public(name):
    return not name.startswith("_")


def _describe(path, thing, found):
    if inspect.isclass(thing):
        _describe_class(path, thing, found)
    elif inspect.isroutine(thing):
        found["names"][path] = "function"
        found["arguments"][path] = describe_arguments(thing)
    else:
        found["names"][path] = "attribute"  # a caller cannot tell a property from a field


def _describe_class(path, cls, found):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dist_ckpt")]
    found["names"][path] = "class"
    # Our classes go by their public names, since they may move between modules. Internal bases are left out.
    found["bases"][path] = [
        f"{base.__module__.partition('.')[0]}.{base.__name__}"
        for base in cls.__mro__[1:-1]
        if (base.__name__ in package.__all__ if base in ours else base.__module__ not in ("abc", "typing"))
    ]
    if inspect.isfunction(cls.__init__):
        found["arguments"][path] = describe_arguments(cls)
    if dataclasses.is_dataclass(cls):
        found["names"][path] = "frozen dataclass" if cls.__dataclass_params__.frozen else "dataclass"
        found["fields"][path] = [field.name for field in dataclasses.fields(cls) if _is_public(field.name)]
        found["names"].update({f"{path}.{name}": "attribute" for name in found["fields"][path]})
    for name in sorted({name for base in ours for name in vars(base) if _is_public(name)}):
        _describe(f"{path}.{name}", getattr(cls, name), found)
    found["names"].update({f"{path}.{name}": "function" for name in PROTOCOLS if hasattr(cls, name)})


def describe_arguments(function):
    """In order. An argument with no "default" is required."""
    described = []
    for one in inspect.signature(function).parameters.values():
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind)  # their names mean nothing to a caller
        default = {"default": "empty"} if stars else {} if one.default is one.empty else {"default": repr(one.default)}
        if one.name != "self":
            described.append({"name": stars or one.name, "kind": one.kind.name.lower(), **default})
    return described


def describe_commands():
    root = typer.main.get_command(build_app())
    commands = {"dist-ckpt": root, **{f"dist-ckpt {name}": command for name, command in root.commands.items()}}
    return {"arguments": {name: _command_arguments(command) for name, command in commands.items()}}


def _command_arguments(command):
    described = []
    for one in command.params:
        if one.param_type_name == "argument":
            kind = "argument" if one.nargs == 1 else "repeated argument"
            names = [f"argument {1 + sum(earlier['kind'] in POSITIONAL for earlier in described)}"]
        else:
            kind = "flag" if one.is_flag else "repeated option" if one.multiple else "option"
            names = [*one.opts, *one.secondary_opts]
        facts = {} if one.required else {"default": repr(_plain(one.default))}
        if one.envvar:
            facts["envvar"] = one.envvar
        # Versions of typer keep the choices in different places, and all show them in the help as a|b|c.
        usage = "" if one.metavar else one.get_help_record(typer.Context(command))[0]
        if choices := re.search(r"\w+(\|\w+)+", usage):
            facts["choices"] = choices[0].split("|")
        described += [{"name": name, "kind": kind, **facts} for name in names]
    # The order of flags means nothing to a caller.
    return sorted(described, key=lambda one: (one["kind"] not in POSITIONAL, one["name"]))


def _plain(value):
    return value.value if isinstance(value, enum.Enum) else value


def describe_behaviour(folder):
    """The exit codes, and the variables that a script may read, as real commands give them in the empty `folder`."""
    run, backup, damaged, newer, nan = (folder / name for name in ("run", "backup", "damaged", "newer", "nan"))
    shutil.copytree(HERE / "format-1-backed-up", folder, dirs_exist_ok=True)
    shutil.copytree(HERE / "format-1-damaged", damaged)
    for manifest in shutil.copytree(run, newer).glob("step-*/manifest.json"):
        manifest.write_bytes(manifest.read_bytes().replace(b'{"version":1,', b'{"version":999,', 1))
    with package.Checkpointer(nan, {"weights": torch.tensor([float("nan")])}) as ckpt:
        ckpt.save(1)
    script, report, torchrun = folder / "train.py", folder / "report.json", folder / "fake/torch/distributed/run.py"
    torchrun.parent.mkdir(parents=True)
    torchrun.write_text(FAKE_TORCHRUN)
    for file in (script, folder / "fake/torch/__init__.py"):
        file.touch()

    def resume(*words, ends_with=0):
        fake = {"PYTHONPATH": str(folder / "fake"), "FAKE_REPORT": str(report), "FAKE_CODE": str(ends_with)}
        with mock.patch.dict(os.environ, fake):
            return dist_ckpt("resume", *words, "--", script)

    outcomes = {
        "--version": dist_ckpt("--version"),
        "-h": dist_ckpt("-h"),
        "verify: sound": dist_ckpt("verify", run),
        "verify: NaN with --finite": dist_ckpt("verify", nan, "--finite"),
        "verify: unknown option": dist_ckpt("verify", run, "--no-such-option"),
        "verify: invalid step": dist_ckpt("verify", run, "--step", "soon"),
        "verify: no such step": dist_ckpt("verify", run, "--step", 9),
        "verify: damage": dist_ckpt("verify", damaged),
        "verify: newer format": dist_ckpt("verify", newer),
        "diff: identical": dist_ckpt("diff", run, backup),
        "diff: different": dist_ckpt("diff", run, run, "--step-a", 3),
        "backup: the store refuses": dist_ckpt("backup", run, script / "below-a-file"),
        "resume: size does not fit": resume(run, "--world-size", 4),
        "resume: no checkpoint": resume(folder / "empty"),
        "resume: damage": resume(damaged, "--step", 3),
        "resume: newer format": resume(newer),
        "resume: the job failed": resume(run, ends_with=1),
        "resume: the job died of SIGTERM": resume(run, ends_with=-15),
        "resume: the job finished": resume(run, "--backup", backup),
    }
    places = {str(run): "RUN", str(backup): "--backup"}
    seen = json.loads(report.read_text())
    return {
        "exit_codes": {"Preempted": package.Preempted(1).code, **{case: ran.code for case, ran in outcomes.items()}},
        "environment": {name: places[value] for name, value in sorted(seen.items()) if value in places},
    }


def write_record():
    with tempfile.TemporaryDirectory() as folder:
        behaviour = describe_behaviour(Path(folder))
    text = json.dumps({"python": describe_python(), "commands": describe_commands(), "behaviour": behaviour}, indent=1)
    one_line = lambda match: json.dumps(json.loads(match[0]))  # noqa: E731
    RECORD.write_text(re.sub(r'\{\s+"name":[^}]*\}|\[\s+"[^]]*\]', one_line, text) + "\n")


def breaks(released, current):
    """Each way in which `current` would break a caller of `released`. Compatible additions are none."""
    problems = []
    for section, entries in released.items():
        for path, old in entries.items():
            if path not in current[section]:
                problems.append(f"{path} is gone from the {section}")
                continue
            new = current[section][path]
            if section == "arguments":
                problems += [f"{path}: {problem}" for problem in _argument_breaks(old, new)]
            elif not _is_compatible(section, old, new):
                problems.append(f"{path}: the {section} had {old}, and now have {new}")
    return problems


def _is_compatible(what, old, new):
    if what in ("bases", "choices"):
        return set(old) <= set(new or ())
    return old == (new[: len(old)] if what == "fields" else new)


def _argument_breaks(released, current):
    old, new = ({one["name"]: one for one in arguments} for arguments in (released, current))
    for name, facts in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for fact, value in facts.items():
            if not _is_compatible(fact, value, new[name].get(fact)):
                yield f"the {fact} of {name} was {value}, and is now {new[name].get(fact)}"
        if facts["kind"] in POSITIONAL and list(old).index(name) != list(new).index(name):
            yield f"{name} has another position"
    if [name for name in old if name in new] != [name for name in new if name in old]:
        yield "the arguments are in another order"
    yield from (f"{name} is new and required" for name in new if name not in old and "default" not in new[name])
