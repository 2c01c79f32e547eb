"""Programs that wrap the Trainer in options of their own. Each is translated for the reader in ../read.py."""

from meshplan.launch_files.config_format import ConfigFormat
from meshplan.trainers.transformers.front_ends import (
    axolotl,
    llama_factory,
    llama_factory_v1,
    swift,
    torchtune,
)

FORMATS: tuple[ConfigFormat, ...] = tuple(
    module.FRONT_END.format() for module in (axolotl, torchtune, llama_factory_v1, llama_factory, swift)
)
