"""Add a model to the presets, or replace one.

python scripts/add_preset.py NAME CONFIG HUB_ID URL [further Hub ids of the same shape]
"""

import json
import sys
from pathlib import Path

from meshplan.catalog.models import PRESETS_FILE
from meshplan.files import write_text
from meshplan.readers.documents import read_document
from meshplan.readers.models import model_from_config


def add_preset(name: str, config: str, hub_id: str, url: str, *same_shape: str) -> None:
    shape = model_from_config(read_document(Path(config)), name).to_dict()
    del shape["name"]
    presets = json.loads(PRESETS_FILE.read_bytes())["models"]
    ids = list(dict.fromkeys([*presets.get(name, {}).get("same_shape", ()), *same_shape]))
    presets[name] = {"shape": shape, "source": {"hub_id": hub_id, "url": url}}
    if ids:
        presets[name]["same_shape"] = ids
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(presets[key])}" for key in sorted(presets))
    write_text(PRESETS_FILE, f'{{"version": 1, "models": {{\n{lines}\n}}}}\n', force=True)


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    add_preset(*sys.argv[1:])
