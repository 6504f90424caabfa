"""Checks a plugin class against the hooks of its base, since the framework would never call a misspelt one."""

import inspect
from collections.abc import Iterator
from difflib import get_close_matches
from types import CodeType
from typing import Any

from trainboost.errors import ConfigurationError

_KEYWORDS = {"augmentation": ["modifiable_args"], "callbacks": ["accelerator"]}  # other arguments go by position
_REMOVED = {"meet": ["check_compatibility"]}


def verify_hooks(plugin: type, base: type) -> None:
    """Refuse a hook that can't take the framework's arguments, and a member that looks like a misspelt hook.

    That is a public member with nearly a hook's name and of its kind (method or value), which the plugin's own code
    never uses, in a class that doesn't define that hook too.
    """
    hooks = {name: callable(getattr(base, name)) for name in vars(base) if not name.startswith("_")}
    members = [(kind, *each) for kind in plugin.__mro__ if kind is not base for each in vars(kind).items()]
    used = {each for _, name, member in members for each in _names_used_by(member) if each != name}
    for kind, name, _ in members:
        if hooks.get(name):
            _check_signature(plugin, base, name)
        elif name not in hooks and name not in used and not name.startswith("_"):
            same_kind = [hook for hook, is_method in hooks.items() if is_method == callable(getattr(plugin, name))]
            nearest = _REMOVED.get(name) or get_close_matches(name, same_kind, n=1, cutoff=0.8)
            if nearest and nearest[0] not in vars(kind):
                raise ConfigurationError(
                    f"{plugin.__name__}.{name} is not a hook, so it would be ignored. Did you mean '{nearest[0]}'? "
                    "If it is a member of your own, start its name with an underscore."
                )


def _names_used_by(member: Any) -> Iterator[str]:
    """The attributes and globals that a method or property mentions, in nested functions too."""
    function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
    if isinstance(code := getattr(function, "__code__", member), CodeType):
        yield from code.co_names
        yield from (name for each in code.co_consts for name in _names_used_by(each))


def _check_signature(plugin: type, base: type, name: str) -> None:
    is_class_hook = isinstance(vars(base)[name], classmethod)
    expected, given = (getattr(kind if is_class_hook else object.__new__(kind), name) for kind in (base, plugin))
    parameters, keywords = inspect.signature(expected).parameters, _KEYWORDS.get(name, [])
    positional = [each for each in parameters if each not in (*keywords, "kwargs")]
    try:
        inspect.signature(given, follow_wrapped=False).bind(*positional, **dict.fromkeys(keywords))
    except (TypeError, ValueError) as error:
        method, names = "a class method" if is_class_hook else "a method", ", ".join(parameters)
        cure = f"Make it {method} that takes ({names.replace('kwargs', '**kwargs')})."
        raise ConfigurationError(f"{plugin.__name__}.{name} can't be called as a hook: {error}. {cure}") from None
