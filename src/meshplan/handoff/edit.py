"""Edit a launch's files in memory, and read the edited files again."""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from meshplan.errors import InputError
from meshplan.handoff.launch import Launch
from meshplan.handoff.places import is_launcher_option, place_in
from meshplan.handoff.training_call import File, document_in
from meshplan.launch_files.editing.document import with_value
from meshplan.launch_files.editing.script import STYLES, ScriptText, Style
from meshplan.launch_files.options import Change, Settings, key_of
from meshplan.launch_files.programs import program_at
from meshplan.readers.text import DOCUMENT_SUFFIXES


@dataclass(frozen=True)
class Edited:
    launch: Launch  # as read from the new texts
    changes: tuple[Change, ...]  # those that could be made
    texts: dict[File, str]  # the new text of each file that differs


def edited_launches(launch: Launch, settings: Settings) -> Iterator[Edited]:
    """Try each style of editing. Yields those that can still be read and changed no other option."""
    wanted = {
        change: name for name in settings for change in launch.options.changes_to({name: settings[name]})
    }
    # Add options first: a new one is placed beside an old one, which a later change may remove.
    in_order = sorted(wanted.items(), key=lambda each: each[0].old is not None)
    tried: list[dict[File, str]] = [{}]
    for style in STYLES:
        editor = _Editor(launch, style, settings)
        made = {change for change, name in in_order if editor.make(name, change, settings[name])}
        if (texts := editor.texts()) in tried:
            continue
        tried.append(texts)
        with suppress(InputError):
            after = launch.edited(texts)
            if _other_options(after, settings, made) == _other_options(launch, settings, made):
                yield Edited(after, tuple(change for change in wanted if change in made), texts)


def _other_options(launch: Launch, settings: Settings, made: set[Change]) -> dict[str, list[str]]:
    changed = {key_of(name) for name in (*settings, *(change.option for change in made))}
    return {key: values for key, values in launch.options.values.items() if key not in changed}


class _Editor:
    def __init__(self, launch: Launch, style: Style, settings: Settings) -> None:
        origin, self.options = launch.origin, launch.options
        self.scripts: dict[File, ScriptText] = {}
        self.documents: dict[File, tuple[dict[Any, Any], str]] = {}
        self.lists: set[File] = set()  # JSON lists of arguments, which are edited as one command line
        for file in origin.files:
            name, text = file
            if text in origin.script.followed:
                end = origin.call.end[1] if origin.call.end[0] == text else None
                self.scripts[file] = ScriptText(text, origin.script.followed[text], end, style)
            elif file == origin.files[0] or (name.endswith(DOCUMENT_SUFFIXES) and name != "config.json"):
                data = document_in(text, name)
                if isinstance(data, dict):
                    self.documents[file] = data, text
                elif data:
                    line = f" {shlex.join(origin.call.words)}"
                    self.scripts[file] = ScriptText(line, [(0, len(line))], None, Style(False, True))
                    self.lists.add(file)
        # A new option goes beside the trainer's own options, and never among the launcher's.
        words = origin.call.words
        own = {word.partition("=")[0] for word in words[program_at(words) or 0 :]}
        spelled = (self.options.spelled(name) for name in (*settings, *self.options.values))
        self.neighbours = [name for name in dict.fromkeys(spelled) if name in own]

    def make(self, name: str, change: Change, value: Any) -> bool:
        """Make one change in whichever file has a place for it. False if none has."""
        if change.old is None and not is_launcher_option(name) and self._add_to_script(change, value):
            return True
        if change.old is not None and sum(script.change(change, value) for script in self.scripts.values()):
            return True
        if change.option.startswith("--") or change.option.isupper():
            return False
        for file, (data, text) in self.documents.items():
            path = place_in(data, name, change, self.options)
            if path and (edited := with_value(text, file[0], path, value)):
                self.documents[file] = data, edited
                return True
        return False

    def _add_to_script(self, change: Change, value: Any) -> bool:
        scripts = sorted(self.scripts.values(), key=lambda script: script.end is None)
        if change.option.isupper():
            return bool(scripts) and not self.lists and scripts[0].add(change, value, ())
        return any(script.add(change, value, self.neighbours) for script in scripts)

    def texts(self) -> dict[File, str]:
        texts = {file: text for file, (_, text) in self.documents.items()}
        for file, script in self.scripts.items():
            is_list = file in self.lists
            texts[file] = json.dumps(shlex.split(script.text), indent=2) + "\n" if is_list else script.text
        return {file: text for file, text in texts.items() if text != file[1]}
