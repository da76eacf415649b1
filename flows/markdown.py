"""Keep the user's names as text, in a terminal and in Markdown."""

import html
import re


def one_line(name: str) -> str:
    return "".join(character if character.isprintable() else " " for character in name)


def markdown_text(text: str) -> str:
    return html.escape(re.sub(r"([\\`*_\[\]|~$!:@])", r"\\\1", one_line(text)), quote=False)
