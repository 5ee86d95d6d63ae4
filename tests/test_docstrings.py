"""`help()` on a public name explains every argument and shows an example. Examples are compiled, and never run."""

import dataclasses
import inspect
import itertools
import pydoc
import re
import textwrap

import pytest

import dist_ckpt
from dist_ckpt.integrations import accelerate, lightning, transformers

MODULES = (dist_ckpt, accelerate, lightning, transformers)
NAMES = {name: getattr(module, name) for module in MODULES for name in module.__all__ if name != "__version__"}


def own_members(cls):
    """The public methods and properties that dist_ckpt defines for `cls`, and not those of torch or Lightning."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dist_ckpt")]
    members = {name: getattr(cls, name, None) for base in ours for name in vars(base) if not name.startswith("_")}
    return {name: one for name, one in members.items() if inspect.isroutine(one) or isinstance(one, property)}


MEMBERS = {
    f"{name}.{member_name}": member
    for name, cls in NAMES.items()
    if inspect.isclass(cls)
    for member_name, member in own_members(cls).items()
}


def parameters(thing):
    """The names that a docstring must mention. A bare `*args` or `**kwargs` has nothing to explain."""
    function = thing.__init__ if inspect.isclass(thing) else thing
    names = list(inspect.signature(function).parameters) if inspect.isroutine(function) else []
    if dataclasses.is_dataclass(thing):
        names += [field.name for field in dataclasses.fields(thing)]
    return {name for name in names if not name.startswith("_")} - {"self", "args", "kwargs"}


def split_example(docstring):
    """The text outside the `Example:` section, and the code that is indented under that heading."""
    before, _, rest = inspect.cleandoc(docstring or "").partition("\nExample:\n")
    lines = rest.splitlines()
    code = list(itertools.takewhile(lambda line: not line or line.startswith(" "), lines))
    return "\n".join([before, *lines[len(code) :]]), textwrap.dedent("\n".join(code)).strip()


def unexplained(thing, docstring):
    """A name that appears only in the example has not been explained."""
    text, _ = split_example(docstring)
    return sorted(parameters(thing) - set(re.findall(r"\w+", text)))


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_explains_its_arguments_and_fields(name):
    assert NAMES[name].__doc__
    assert unexplained(NAMES[name], NAMES[name].__doc__) == []


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_an_example_that_compiles(name):
    _, code = split_example(NAMES[name].__doc__)
    assert code, "There is no `Example:` section with indented code."
    compile(code, f"<the example of {name}>", "exec")


@pytest.mark.parametrize("name", MEMBERS)
def test_a_public_method_explains_its_arguments(name):
    docstring = inspect.getdoc(MEMBERS[name])  # as in help(), an override may inherit its docstring
    assert docstring
    assert unexplained(MEMBERS[name], docstring) == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_dir_and_help_show_every_public_name(module):
    assert set(module.__all__) <= set(dir(module))
    page = pydoc.render_doc(module, renderer=pydoc.plaintext)
    for name in set(module.__all__) - {"__version__"}:
        assert re.search(rf"^    (class )?{name}\b", page, re.MULTILINE), name
        assert inspect.getdoc(NAMES[name]).splitlines()[0] in page, name


def test_the_checks_notice_an_incomplete_docstring():
    def train(steps, *, rate=0.1):
        """Train for `steps` steps, at a moderate speed.

        Example:
            train(3, rate=0.5)

        Returns:
            Nothing.
        """

    assert unexplained(train, train.__doc__) == ["rate"]
    assert split_example(train.__doc__)[1] == "train(3, rate=0.5)"
    assert split_example("Train.\n\nExample:\ntrain(3)")[1] == ""
