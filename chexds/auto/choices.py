"""A config with a reason for each of its settings."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from chexds.storage import yaml_text


@dataclass
class Choices:
    """A config, as groups of settings that share a reason."""

    heading: str
    backbones: list[str] = field(default_factory=list)
    groups: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)

    def add(self, section: str, reason: str, **settings: Any) -> None:
        self.groups.append((section, reason, settings))

    def text(self) -> str:
        parts, current = [_comment(self.heading)], ""
        for section, reason, settings in self.groups:
            parts += [f"{section}:\n"] * (section != current and bool(section))
            lines = "".join(
                yaml_text({key: value}, default_flow_style=None if isinstance(value, dict) else False, width=200)
                for key, value in settings.items()
            )
            parts.append(textwrap.indent(_comment(reason) + lines, "  " * bool(current := section)))
        return "".join(parts)


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 112))
